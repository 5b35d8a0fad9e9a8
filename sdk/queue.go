package sdk

import (
	"container/list"
	"math/bits"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// A queue holds the reads of one connection that wait for a worker. It may have tens of thousands.
type queue struct {
	reads   list.List // of *read, oldest first
	ofOrder [64]int   // how many have a size from 2^i to below 2^(i+1)
}

func (q *queue) add(r *read) {
	r.queued = q.reads.PushBack(r)
	q.ofOrder[bits.Len(uint(r.size))-1]++
}

func (q *queue) remove(r *read) {
	q.reads.Remove(r.queued)
	q.ofOrder[bits.Len(uint(r.size))-1]--
}

// leastSize returns a size that no queued read is below.
func (q *queue) leastSize() int {
	order := 0
	for q.ofOrder[order] == 0 {
		order++
	}
	return 1 << order
}

// whoseTurn returns the read that gets the next slice, or nil.
//
// Reads go in order of arrival, because if they shared a busy link equally, all would finish last. The exception
// is a read that is much smaller (see plan.Passes). So the candidates are the oldest read, the first that is much
// smaller than that, the first that is much smaller again, and so on. They take turns. A small read thus never
// waits for a large one, and no number of small ones can stop a large one.
func (q *queue) whoseTurn() (chosen *read) {
	if q.reads.Len() == 0 {
		return nil
	}
	chosen = q.reads.Front().Value.(*read)
	last, least := chosen, q.leastSize()
	// No later read need pass one that takes a single turn.
	for e := last.queued; e != nil && last.size > last.slice && plan.Passes(least, last.size); e = e.Next() {
		if r := e.Value.(*read); plan.Passes(r.size, last.size) {
			if last = r; r.turn < chosen.turn {
				chosen = r
			}
		}
	}
	return chosen
}
