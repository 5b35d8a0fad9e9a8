package core

import (
	"container/heap"
	"time"
)

// A Clock has the ledger's time, which its caller moves, and the timers that wait for it.
type Clock struct {
	now    time.Duration
	timers timerHeap
	lastID uint64
}

// A Timer calls Fire once the clock has reached it.
type Timer struct {
	Fire     func()
	at       time.Duration
	position int // one more than its index in the heap, or 0 if it is not set
}

// At returns the time for which the timer was last set.
func (t *Timer) At() time.Duration { return t.at }

// IsSet reports whether the timer is still to fire.
func (t *Timer) IsSet() bool { return t.position != 0 }

// Now returns the time since the ledger was made.
func (c *Clock) Now() time.Duration { return c.now }

// Advance moves the time forward and fires the timers that are due. It is called before each input.
// A timer that fires sees the new time, so after a long pause a periodic timer fires only once.
func (c *Clock) Advance(now time.Duration) {
	c.now = max(c.now, now)
	for len(c.timers) > 0 && c.timers[0].at <= c.now {
		heap.Pop(&c.timers).(*Timer).Fire()
	}
}

// NextDeadline returns when Advance must next be called, if no input comes first.
func (c *Clock) NextDeadline() (at time.Duration, ok bool) {
	if len(c.timers) == 0 {
		return 0, false
	}
	return c.timers[0].at, true
}

// Set makes t fire after the given time, in place of any time that it was set for.
func (c *Clock) Set(t *Timer, after time.Duration) {
	if t.at = c.now + after; t.IsSet() {
		heap.Fix(&c.timers, t.position-1)
	} else {
		heap.Push(&c.timers, t)
	}
}

// Stop keeps t from firing, if it is set.
func (c *Clock) Stop(t *Timer) {
	if t.IsSet() {
		heap.Remove(&c.timers, t.position-1)
	}
}

// NewID returns a number greater than any before it. Links, claims, connections, reads and jobs
// share this one sequence, so ids never collide and comparing two tells which came first.
func (c *Clock) NewID() uint64 {
	c.lastID++
	return c.lastID
}

type timerHeap []*Timer

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].position, h[j].position = i+1, j+1
}

func (h *timerHeap) Push(x any) {
	*h = append(*h, x.(*Timer))
	x.(*Timer).position = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h, t.position = nil, (*h)[:last], 0
	return t
}
