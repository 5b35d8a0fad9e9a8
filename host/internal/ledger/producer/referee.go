package producer

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/overload"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// When several consumers overload our network link, each sees only that its own pull is late. If all of
// them gave way, or none did, every pull would be lost. So they report their long reads, and we pick.

const (
	// reportLife is how long a report counts. The next one is due well before that.
	reportLife = 3 * plugins.MaxPingInterval
	// maxReported bounds one report, which has a reading for each tier of a connection. Real ones are
	// shorter, since the reads of each tier are at most a quarter of the size of those in the tier before.
	maxReported = 32
)

// A referee is our state for picking. It ticks for as long as reports come.
type referee struct {
	tick core.Timer
	load overload.Load
}

// reports is what the referee knows of one consumer.
type reports struct {
	readings []*peerpb.Reading // from its last report
	at       time.Duration
	picked   []uint64 // the last few claims that we told to give way
}

func (c *consumer) onReadings(readings []*peerpb.Reading) {
	if len(readings) == 0 {
		return
	}
	s := c.side
	c.reports.readings, c.reports.at, c.lastUsed = readings[:min(len(readings), maxReported)], s.clock.Now(), s.clock.Now()
	s.plugins.Served(readings[0].GetTransport(), c.incarnation)
	if !s.referee.tick.IsSet() {
		s.clock.Set(&s.referee.tick, s.plugins.PingInterval())
	}
}

func (s *Side) pickWhoGivesWay() {
	var jobs []*overload.Job
	var total float64
	reporting := 0
	for _, c := range core.Sorted(s.consumers) {
		if s.clock.Now()-c.reports.at > reportLife {
			c.reports.readings = nil
		}
		reporting += min(len(c.reports.readings), 1)
		for _, m := range c.reports.readings {
			// A read that we have picked may be reported again before its consumer hears of that.
			if j := c.reportedJob(m); j.Left > 0 && !slices.Contains(c.reports.picked, m.GetClaim()) {
				jobs, total = append(jobs, j), total+j.Rate
			}
		}
	}
	r, interval := &s.referee, s.plugins.PingInterval()
	if reporting == 0 {
		r.load = overload.Load{}
		return
	}
	s.clock.Set(&r.tick, interval)
	boost := r.load.Observe(total, interval)
	for _, j := range jobs {
		j.Rate *= boost
	}
	var excess []*overload.Job
	if reporting > 1 { // a consumer that is alone sees all that we do and more, and decides for itself
		excess = overload.CrowdedOut(jobs)
	}
	r.load.Note(len(excess) > 0, interval)
	for _, j := range excess {
		if r.load.Lasting(j) {
			j.GiveWay()
		}
	}
}

// reportedJob returns a reading as it should stand by now, if it has kept its rate.
func (c *consumer) reportedJob(m *peerpb.Reading) *overload.Job {
	age, rate := c.side.clock.Now()-c.reports.at, float64(m.GetBytesPerSecond())
	return &overload.Job{
		Pull: m.GetLease(), Left: float64(m.GetBytesLeft()) - rate*age.Seconds(), Behind: float64(m.GetBytesBehind()), Rate: rate,
		TimeLeft: (time.Duration(m.GetTimeLeftNs()) - age).Seconds(), Running: (time.Duration(m.GetRunningNs()) + age).Seconds(),
		GiveWay: func() {
			picked := c.reports.picked
			c.reports.picked = append(picked[max(len(picked)-maxReported, 0):], m.GetClaim())
			c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Renewed{Renewed: &peerpb.Renewed{GiveWay: []uint64{m.GetClaim()}}}})
		},
	}
}
