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
}

func newBlame(t *tally, stall time.Duration) *blame {
	b := &blame{tally: t, stall: stall, stop: make(chan struct{})}
	b.watching.Go(b.watchForPauses)
	return b
}

// watchForPauses takes the delays that we suffer as a measure of those that the hosts do.
func (b *blame) watchForPauses() {
	beat := b.stall / 30
	for last := time.Now(); ; {
		select {
		case <-b.stop:
			return
		case <-time.After(beat):
		}
		now := time.Now()
		if now.Sub(last) > beat+b.stall/5 {
			b.mu.Lock()
			b.pauses = append(b.pauses, span{last, now.Add(b.stall)}) // a timeout may fall some time after
			b.mu.Unlock()
		}
		last = now
	}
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

// failed records a request that failed after living for the given span.
func (b *blame) failed(life span, needs []*node, what string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.failures = append(b.failures, failure{life, needs, what})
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
		case slices.ContainsFunc(b.pauses, f.overlaps):
			b.tally.excused()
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
