package chaos

import (
	"slices"
	"sync"
	"time"
)

// A span is a stretch of time. One with no end is still going on.
type span struct{ from, to time.Time }

func (s span) overlaps(o span) bool {
	return (s.to.IsZero() || !s.to.Before(o.from)) && (o.to.IsZero() || !o.to.Before(s.from))
}

// blame decides whether a request had a right to fail: only if a host that it needed was broken
// during its life, or the machine stood still for so long that a timeout could fairly run out.
type blame struct {
	tally *tally
	stall time.Duration

	mu       sync.Mutex
	faults   []*outage
	pauses   []span
	failures []failure // not yet judged

	stop     chan struct{}
	watching sync.WaitGroup
}

type outage struct {
	span
	node *node
}

type failure struct {
	span
	needs []*node
	what  string
	// dawdled means that we took so long from its offer to its pull that the lease could run out.
	dawdled bool
	// late means that its event, whatever it said, came after its deadline.
	late bool
}

func newBlame(t *tally, stall time.Duration) *blame {
	b := &blame{tally: t, stall: stall, stop: make(chan struct{})}
	b.watching.Go(b.watchForPauses)
	return b
}

// watchForPauses takes the delays that we suffer as a measure of those that the hosts do. They
// are added up over a stall time, since a starved process loses its time in many small pieces.
func (b *blame) watchForPauses() {
	const beats = 30
	beat := b.stall / beats
	for recent := []time.Time{time.Now()}; ; recent = recent[max(len(recent)-beats, 0):] {
		select {
		case <-b.stop:
			return
		case <-time.After(beat):
		}
		now := time.Now()
		if lost := now.Sub(recent[0]) - time.Duration(len(recent))*beat; lost > b.stall/3 {
			b.mu.Lock()
			b.pauses = append(b.pauses, span{recent[0], now.Add(b.stall)}) // a timeout may fall some time after
			b.mu.Unlock()
			recent = nil
		}
		recent = append(recent, now)
	}
}

// overdue reports whether a wait has gone on for longer than its limit, which is ten times as
// long if the machine has stood still meanwhile.
func (b *blame) overdue(began time.Time, limit time.Duration) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n := len(b.pauses); n > 0 && b.pauses[n-1].to.After(began) {
		limit *= 10
	}
	return time.Since(began) > limit
}

// fault records that n, which may be nil, is broken from the given time until repaired is called.
func (b *blame) fault(n *node, from time.Time) (repaired func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	o := &outage{span{from: from}, n}
	b.faults = append(b.faults, o)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		o.to = time.Now()
	}
}

func (b *blame) failed(f failure) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failures = append(b.failures, f)
}

// judge rules on the failures that came before a time up to which every fault is known.
func (b *blame) judge(before time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failures = slices.DeleteFunc(b.failures, func(f failure) bool {
		switch {
		case f.to.After(before):
			return false
		case slices.ContainsFunc(b.faults, func(o *outage) bool { return slices.Contains(f.needs, o.node) && o.overlaps(f.span) }):
		case f.dawdled || slices.ContainsFunc(b.pauses, f.overlaps):
			b.tally.excused()
		case f.late:
			b.tally.broken(lateEvent, "%s", f.what)
		default:
			b.tally.broken(needlessFailure, "with no fault on a host that it needed, %s", f.what)
		}
		return true
	})
}

// close judges the failures that are left.
func (b *blame) close() {
	close(b.stop)
	b.watching.Wait()
	b.judge(time.Now())
}
