package ledger

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// Consumers that share a producer's link each see only that their own pull is late. If each gave
// way, or none, all would be lost. So they report their long reads, and the producer picks.

const (
	// A report counts for reportLife, which outlasts the time to the next.
	reportLife = 3 * maxPingInterval
	// maxReported bounds one report. Each lane is a quarter of the one before, so there are never as many.
	maxReported = 32
)

// report tells a producer how the jobs that a connection is serving stand.
func (l *Ledger) report(p *peer, jobs []*job) {
	if !p.welcomed || len(jobs) == 0 {
		return
	}
	m := &peerpb.Renew{Seen: p.transports.GetVersion()}
	for _, j := range jobs {
		m.Readings = append(m.Readings, &peerpb.Reading{
			Claim: j.claim, Lease: p.sources[j.claim].lease, Transport: p.sources[j.claim].transport,
			BytesLeft: uint64(j.left), BytesBehind: uint64(j.behind), BytesPerSecond: uint64(j.rate),
			TimeLeftNs: int64(j.slack * 1e9), RunningNs: int64(j.running * 1e9),
		})
	}
	l.io.Send(p.link, &peerpb.Request{Kind: &peerpb.Request_Renew{Renew: m}})
}

// A referee is the producer's state for picking. It runs for as long as reports come.
type referee struct {
	tick timer
	load load
}

func (l *Ledger) onReadings(c *consumer, readings []*peerpb.Reading) {
	if len(readings) == 0 {
		return
	}
	c.readings, c.reportedAt, c.lastUsed = readings[:min(len(readings), maxReported)], l.now, l.now
	l.transportWorks(readings[0].GetTransport())
	if r := &l.referee; r.tick.slot == 0 {
		r.tick.fire = l.pickWhoGivesWay
		l.setTimer(&r.tick, l.pingInterval())
	}
}

func (l *Ledger) pickWhoGivesWay() {
	var jobs []*job
	var total float64
	reporting := 0
	for _, c := range sortedByKey(l.consumers) {
		if l.now-c.reportedAt > reportLife {
			c.readings = nil
		}
		reporting += min(len(c.readings), 1)
		for _, m := range c.readings {
			// One that has been picked may be reported again before its consumer hears of that.
			if j := l.reportedJob(c, m); j.left > 0 && !slices.Contains(c.gaveWay, m.GetClaim()) {
				jobs, total = append(jobs, j), total+j.rate
			}
		}
	}
	r := &l.referee
	if reporting == 0 {
		r.load = load{}
		return
	}
	l.setTimer(&r.tick, l.pingInterval())
	boost := r.load.observe(total, l.pingInterval())
	for _, j := range jobs {
		j.rate *= boost
	}
	var excess []*job
	if reporting > 1 { // one alone knows better
		excess = crowdedOut(jobs)
	}
	r.load.note(len(excess) > 0, l.pingInterval())
	for _, j := range excess {
		if r.load.lasting(j) {
			j.giveWay()
		}
	}
}

// reportedJob returns a reading as it should stand by now.
func (l *Ledger) reportedJob(c *consumer, m *peerpb.Reading) *job {
	age, rate := l.now-c.reportedAt, float64(m.GetBytesPerSecond())
	return &job{
		pull: m.GetLease(), left: float64(m.GetBytesLeft()) - rate*age.Seconds(), behind: float64(m.GetBytesBehind()), rate: rate,
		slack: (time.Duration(m.GetTimeLeftNs()) - age).Seconds(), running: (time.Duration(m.GetRunningNs()) + age).Seconds(),
		giveWay: func() {
			c.gaveWay = append(c.gaveWay[max(len(c.gaveWay)-maxReported, 0):], m.GetClaim())
			l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Renewed{Renewed: &peerpb.Renewed{GiveWay: []uint64{m.GetClaim()}}}})
		},
	}
}
