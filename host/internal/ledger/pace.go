package ledger

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A connection's rate is taken over paceSamples heartbeats, and is known after half as many.
const paceSamples = 4

// A pace measures how fast a connection's bytes arrive, for as long as it has reads without a break.
type pace struct {
	landed  int
	samples []paceSample // oldest first
}

type paceSample struct {
	at     time.Duration
	landed int
}

// sample returns the rate in bytes a second, or 0 if it is not known yet.
func (p *pace) sample(now time.Duration) float64 {
	p.samples = append(p.samples[max(len(p.samples)-paceSamples, 0):], paceSample{now, p.landed})
	first := p.samples[0]
	if len(p.samples) <= paceSamples/2 || now == first.at {
		return 0
	}
	return float64(p.landed-first.landed) / (now - first.at).Seconds()
}

// land records how many of the read's bytes have landed in all.
func (r *read) land(bytes uint64) {
	if more := int(min(bytes, uint64(r.source.bytes))) - r.landed; more > 0 {
		r.landed += more
		r.conn.pace.landed += more
		r.conn.wasIdle = false
	}
}

// onLanded follows the pong of each heartbeat. It fails pulls that cannot be in time, where that
// saves others.
func (l *Ledger) onLanded(p *plugin, landed []*pluginpb.Landed) {
	for _, m := range landed {
		if r := p.reads[m.GetId()]; r != nil {
			r.land(m.Bytes)
			p.counts = true
		}
	}
	var busy []*conn
	var total float64
	for _, c := range sortedByKey(p.conns) {
		if len(c.reads) > 0 {
			c.rate = c.pace.sample(l.now)
			busy, total = append(busy, c), total+c.rate
		}
	}
	if len(busy) == 0 || !p.counts {
		p.load = load{}
		return
	}
	if total == 0 {
		return
	}

	boost := p.load.observe(total, l.pingInterval())
	var firsts, excess []*job
	var overloaded bool
	for _, c := range busy {
		if c.rate == 0 {
			continue
		}
		lanes := lanesOf(l.jobsOf(c))
		late, gain := inTheWay(lanes, c.rate*boost)
		excess, overloaded = append(excess, late...), overloaded || gain
		running := l.firstsOf(c, lanes)
		l.report(c.peer, running)
		for _, j := range running {
			first, s := *j, c.peer.sources[j.claim]
			first.rate, first.giveWay = j.rate*boost, func() { l.crowdOut(s) }
			firsts = append(firsts, &first)
		}
	}
	if len(excess) == 0 {
		excess = crowdedOut(firsts)
	}
	p.load.note(overloaded || len(excess) > 0, l.pingInterval())
	for _, j := range excess {
		if p.load.lasting(j) {
			j.giveWay()
		}
	}
}

// jobsOf returns the connection's reads in order of arrival, and then those that wait for its window.
func (l *Ledger) jobsOf(c *conn) (jobs []*job) {
	newJob := func(s *source, size, landed int) *job {
		return &job{
			pull: s.pull.sources[0].claim, claim: s.claim,
			size: float64(size), left: float64(size - landed), slack: (s.pull.deadline.at - l.now).Seconds(),
		}
	}
	for _, r := range sortedByKey(c.reads) {
		if s := r.source; !r.cancelled && r.landed < s.bytes {
			j := newJob(s, s.bytes, r.landed)
			j.giveWay = func() { l.giveWay(s) }
			jobs = append(jobs, j)
		}
	}
	for _, s := range c.queue {
		if s.queuedOn == c && len(jobs) > 0 {
			jobs = append(jobs, newJob(s, s.bytes, 0))
		}
	}
	return jobs
}

// firstsOf returns the jobs that the connection is serving now.
func (l *Ledger) firstsOf(c *conn, lanes []lane) (firsts []*job) {
	lanes = slices.DeleteFunc(lanes, func(ln lane) bool { return ln.jobs[0].giveWay == nil })
	for _, ln := range lanes {
		j := ln.jobs[0]
		r := c.peer.sources[j.claim].read
		if r.firstAt == 0 {
			r.firstAt = l.now
		}
		j.rate, j.behind, j.running = c.rate/float64(len(lanes)), ln.left-j.left, (l.now - r.firstAt).Seconds()
		firsts = append(firsts, j)
	}
	return firsts
}

// crowdOut makes s give way to other connections. So do the reads behind it that are no better off,
// which would only take its place.
func (l *Ledger) crowdOut(s *source) {
	first := s.read
	if first == nil || s.pull.failed() {
		return
	}
	left, latest := s.bytes-first.landed, s.pull.deadline.at+l.pingInterval()
	for _, r := range sortedByKey(first.conn.reads) {
		if o := r.source; r == first || r.id > first.id && o.bytes-r.landed >= left && o.pull.deadline.at <= latest {
			l.giveWay(o)
		}
	}
}

// giveWay fails a pull ahead of its deadline, if s is still being read.
func (l *Ledger) giveWay(s *source) {
	if r := s.read; r != nil && !s.pull.failed() {
		l.fail(s.pull, failf(Timeout, "the pull gave way to others, since the link is overloaded: it had %s left for %.3g MB from %s, whose pulls get %.3g MB/s",
			(s.pull.deadline.at-l.now).Round(time.Millisecond), float64(s.bytes-r.landed)/1e6, s.peer, r.conn.rate/1e6))
	}
}
