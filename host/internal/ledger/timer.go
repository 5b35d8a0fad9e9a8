package ledger

import (
	"container/heap"
	"time"
)

// A timer calls fire once the ledger's time has reached it.
type timer struct {
	fire func()
	at   time.Duration
	slot int // one more than its index in the heap, or 0 if it is not set
}

// Advance moves the ledger's time forward and fires the timers that are due. It is called before
// each input.
//
// A timer that fires sees the new time, so after a long pause a periodic timer fires only once.
// Silence is measured by counting heartbeats, so a host that was itself frozen does not time out its
// peers and plugins when it resumes.
func (l *Ledger) Advance(now time.Duration) {
	l.now = max(l.now, now)
	for len(l.timers) > 0 && l.timers[0].at <= l.now {
		heap.Pop(&l.timers).(*timer).fire()
	}
}

// NextDeadline returns when Advance must next be called, if no input comes first.
func (l *Ledger) NextDeadline() (at time.Duration, ok bool) {
	if len(l.timers) == 0 {
		return 0, false
	}
	return l.timers[0].at, true
}

func (l *Ledger) setTimer(t *timer, after time.Duration) {
	t.at = l.now + after
	if t.slot == 0 {
		heap.Push(&l.timers, t)
	} else {
		heap.Fix(&l.timers, t.slot-1)
	}
}

func (l *Ledger) stopTimer(t *timer) {
	if t.slot != 0 {
		heap.Remove(&l.timers, t.slot-1)
	}
}

type timerHeap []*timer

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].at < h[j].at }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].slot, h[j].slot = i+1, j+1
}

func (h *timerHeap) Push(x any) {
	*h = append(*h, x.(*timer))
	x.(*timer).slot = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h, t.slot = nil, (*h)[:last], 0
	return t
}
