package consumer

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/overload"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// shedOverload runs at each of a plugin's heartbeats. It fails the pulls that cannot be in time, where that
// saves others, and tells each producer how our reads stand, so that it can do the same across consumers.
func (s *Side) shedOverload(k *carrier) {
	var busy []*conn
	var total float64
	for _, c := range core.Sorted(k.conns) {
		if len(c.reads) > 0 {
			c.rate = c.pace.Sample(s.clock.Now())
			busy, total = append(busy, c), total+c.rate
		}
	}
	if len(busy) == 0 || !k.counts {
		k.load = overload.Load{}
		return
	}
	if total == 0 {
		return
	}

	interval := s.plugins.PingInterval()
	boost := k.load.Observe(total, interval)
	var firsts, excess []*overload.Job
	var overloaded bool
	for _, c := range busy {
		if c.rate == 0 {
			continue
		}
		tiers := overload.Tiers(c.jobs())
		late, gain := overload.InTheWay(tiers, c.rate*boost)
		excess, overloaded = append(excess, late...), overloaded || gain
		running := c.firsts(tiers)
		c.peer.report(running)
		for _, j := range running {
			first := *j
			first.Rate, first.GiveWay = j.Rate*boost, c.peer.source(j.Claim).crowdOut
			firsts = append(firsts, &first)
		}
	}
	if len(excess) == 0 { // no connection has a queue to shorten, but they may be sharing our own link
		excess = overload.CrowdedOut(firsts)
	}
	k.load.Note(overloaded || len(excess) > 0, interval)
	for _, j := range excess {
		if k.load.Lasting(j) {
			j.GiveWay()
		}
	}
}

// jobs returns the sources that are being read on the connection, in order of arrival, and then those that
// wait for its window.
func (c *conn) jobs() (jobs []*overload.Job) {
	for _, r := range core.Sorted(c.reads) {
		if s, ok := r.errand.owner.(*source); ok && !r.cancelled && r.landed < s.bytes {
			j := s.job(r.landed)
			j.GiveWay = s.giveWay
			jobs = append(jobs, j)
		}
	}
	for _, e := range c.queue {
		if s, ok := e.owner.(*source); ok && e.queuedOn == c && len(jobs) > 0 {
			jobs = append(jobs, s.job(0))
		}
	}
	return jobs
}

func (s *source) job(landed int) *overload.Job {
	return &overload.Job{
		Pull: s.pull.sources[0].id, Claim: s.id, Size: float64(s.bytes), Left: float64(s.bytes - landed), TimeLeft: s.timeLeft().Seconds(),
	}
}

func (s *source) timeLeft() time.Duration { return s.pull.Deadline.At() - s.pull.side.clock.Now() }

// firsts returns the jobs that the connection is serving now, which are the first of each tier.
func (c *conn) firsts(tiers []overload.Tier) (firsts []*overload.Job) {
	now := c.peer.side.clock.Now()
	tiers = slices.DeleteFunc(tiers, func(tier overload.Tier) bool { return tier.Jobs[0].GiveWay == nil })
	for _, tier := range tiers {
		j := tier.Jobs[0]
		r := c.peer.errands[j.Claim].read
		if r.firstAt == 0 {
			r.firstAt = now
		}
		j.Rate, j.Behind, j.Running = c.rate/float64(len(tiers)), tier.Left-j.Left, (now - r.firstAt).Seconds()
		firsts = append(firsts, j)
	}
	return firsts
}

// report tells the producer how the jobs that a connection is serving stand. See producer/referee.go.
func (p *peer) report(jobs []*overload.Job) {
	if !p.welcomed || len(jobs) == 0 {
		return
	}
	m := &peerpb.Renew{}
	for _, j := range jobs {
		s := p.source(j.Claim)
		m.Readings = append(m.Readings, &peerpb.Reading{
			Claim: j.Claim, Lease: s.lease, Transport: s.transport,
			BytesLeft: uint64(j.Left), BytesBehind: uint64(j.Behind), BytesPerSecond: uint64(j.Rate),
			TimeLeftNs: int64(j.TimeLeft * 1e9), RunningNs: int64(j.Running * 1e9),
		})
	}
	p.sendRenew(m)
}

// crowdOut makes s give way to other connections. The reads behind it give way too if they have as many
// bytes left and no more time, since they would only take its place and be late as well.
func (s *source) crowdOut() {
	first := s.read
	if first == nil || s.failed() {
		return
	}
	left, mostTime := s.bytes-first.landed, s.timeLeft()+s.pull.side.plugins.PingInterval()
	for _, r := range core.Sorted(first.conn.reads) {
		if o, ok := r.errand.owner.(*source); ok && (r == first || r.id > first.id && o.bytes-r.landed >= left && o.timeLeft() <= mostTime) {
			o.giveWay()
		}
	}
}

// giveWay fails the pull ahead of its deadline, if s is still being read.
func (s *source) giveWay() {
	if r := s.read; r != nil && !s.failed() {
		s.fail(core.Failf(core.Timeout, "the pull gave way to others, since the link is overloaded: it had %s left for %.3g MB from %s, whose pulls get %.3g MB/s",
			s.timeLeft().Round(time.Millisecond), float64(s.bytes-r.landed)/1e6, s.peer, r.conn.rate/1e6))
	}
}
