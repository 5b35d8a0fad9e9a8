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

// classifier classifies failed requests. A failure is expected only if a host that the request needed
// had a fault during its lifetime. It is excused if the machine paused for long enough to cause a
// timeout. Any other is a violation.
type classifier struct {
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
	// slowSubmit means that we took so long from its offer to its pull that the lease could expire.
	slowSubmit bool
	// late means that its event, whatever it said, came after its deadline.
	late bool
}

func newClassifier(t *tally, stall time.Duration) *classifier {
	b := &classifier{tally: t, stall: stall, stop: make(chan struct{})}
	b.watching.Go(b.watchForPauses)
	return b
}

// watchForPauses detects pauses of the machine from the scheduling delays of this process. Delays
// are summed over one stall time, since a starved process loses its time in many small pieces.
func (b *classifier) watchForPauses() {
	const ticks = 30
	tick := b.stall / ticks
	for recent := []time.Time{time.Now()}; ; recent = recent[max(len(recent)-ticks, 0):] {
		select {
		case <-b.stop:
			return
		case <-time.After(tick):
		}
		now := time.Now()
		if lost := now.Sub(recent[0]) - time.Duration(len(recent))*tick; lost > b.stall/3 {
			b.mu.Lock()
			b.pauses = append(b.pauses, span{recent[0], now.Add(b.stall)}) // a timeout may fall some time after
			b.mu.Unlock()
			recent = nil
		}
		recent = append(recent, now)
	}
}

// overdue reports whether a wait has exceeded its limit. The limit is ten times as long if the
// machine has paused meanwhile.
func (b *classifier) overdue(began time.Time, limit time.Duration) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n := len(b.pauses); n > 0 && b.pauses[n-1].to.After(began) {
		limit *= 10
	}
	return time.Since(began) > limit
}

// fault records that n, which may be nil, is broken from the given time until repaired is called.
func (b *classifier) fault(n *node, from time.Time) (repaired func()) {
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

func (b *classifier) failed(f failure) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failures = append(b.failures, f)
}

// judge classifies the failures that ended before a time. Every fault up to then must be recorded.
func (b *classifier) judge(before time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failures = slices.DeleteFunc(b.failures, func(f failure) bool {
		switch {
		case f.to.After(before):
			return false
		case slices.ContainsFunc(b.faults, func(o *outage) bool { return slices.Contains(f.needs, o.node) && o.overlaps(f.span) }):
		case f.slowSubmit || slices.ContainsFunc(b.pauses, f.overlaps):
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
func (b *classifier) close() {
	close(b.stop)
	b.watching.Wait()
	b.judge(time.Now())
}
