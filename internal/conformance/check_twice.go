package conformance

import (
	"fmt"
	"slices"
	"time"
)

// A backend that mends a fault by itself runs code that is seldom run. These checks strike again while it does.
var twiceChecks = []Check{
	{Name: "cuts-twice", run: checkCutsTwice,
		Rule: "A read that goes on after a cut may be cut again, and again. It is reported ok only with the right bytes."},
	{Name: "cancel-after-cut", run: checkCancelAfterCut,
		Rule: "A read that goes on after a cut reports no byte twice, and can still be cancelled. Nothing lands later, and the connection works."},
	{Name: "cancel-twice", run: checkCancelTwice,
		Rule: "Several reads in a row on one connection can be cancelled midway, and the next gets none of their bytes."},
	{Name: "cancel-in-redial", run: checkCancelInRedial,
		Rule: "Where reads wait for a connection that an earlier cancel has cost, a cancel of one harms no other."},
}

// twiceRead is one slice, of pieces whose ends fall anywhere.
func (r *rig) twiceRead(c *conn) *read {
	return c.start(r.scatter(c.source.all(), span{0, 480 * kib}, 1, 40*kib, 3))
}

// springs reports whether t has acted, or else disarms it, once d has ended or has stood still for a while.
func (r *rig) springs(t *trap, d *read) bool {
	select {
	case <-t.sprung:
	case <-d.done:
	case <-r.ctx.Done():
	case <-time.After(r.Timeout):
	}
	return r.disarm(t)
}

func checkCutsTwice(r *rig) {
	c := r.networkPair(mib)
	// The later cuts fall in the new connection's handshake, just after it, or well into the bytes that it resumes with.
	later := []int{150 * kib, 1, 70, 110, 5000, 70 * kib, 0, 40}
	resumed := false
	r.repeat(3*len(later), func(i int) {
		cuts := []int{[]int{100 * kib, 9, 33333}[i%3], later[i%len(later)], later[i/2%len(later)], 20 * kib}[:2+i/len(later)%3]
		r.during = fmt.Sprintf("with cuts after %v more bytes from the source", cuts)
		fresh := c.reader.dial(c.source)
		defer fresh.hangUp()
		fresh.mustRead()
		last := r.network.armAgain(down, cuts, []func(link){link.reset, link.finish}[i/3%2])
		d := r.twiceRead(fresh)
		resumed = r.springs(last, d) || resumed
		if r.settle(d) || r.settle(fresh.start(list(segment{4 * kib, 512 * kib, 100}))) {
			c.replaceReader()
		}
		r.must(c.reader.verify())
	})
	if r.during = ""; !resumed {
		r.notef("a read ends at its first cut")
	}
	c.reader.dial(c.source).mustRead()
}

func checkCancelAfterCut(r *rig) {
	c := r.networkPair(mib)
	places := []int{0, 20, 50, 90, 200, 50 * kib}
	resumed := false
	r.repeat(len(places), func(i int) {
		r.during = fmt.Sprintf("with a cancel %d bytes after a cut", places[i%len(places)])
		fresh := c.reader.dial(c.source)
		defer fresh.hangUp()
		fresh.mustRead()

		// First learn whether it can stop a read at all.
		held := r.network.arm(down, 100*kib, r.network.hold)
		d := r.twiceRead(fresh)
		r.springs(held, d)
		c.reader.settleDown()
		fenced := r.cancel(d)
		if r.network.mend(); fenced {
			r.skipf("it cannot cancel")
		}

		fresh.mustRead()
		second := newTrap(down, places[i%len(places)], r.network.hold)
		r.network.arm(down, 100*kib, func(l link) {
			r.network.change(func() { r.network.trap = second })
			l.reset()
		})
		d = r.twiceRead(fresh)
		resumed = r.springs(second, d) || resumed
		c.reader.settleDown()
		d.expectHonestProgress()
		if d.cancel(); !r.answeredSoon(cancelTime, d) && !r.answered(min(r.Grace, noticeTime), d) || !d.stopped() {
			r.failf("it can stop a read, but not one that is going on after a cut")
		}
		r.reclaimAll(d)
		r.network.mend()
		r.expectUnchanged(c.reader, 10*time.Millisecond, "a cancelled read had ended")
		fresh.mayRead()
	})
	if !resumed {
		r.notef("a read ends at its first cut")
	}
}

func checkCancelTwice(r *rig) {
	c := r.longPair()
	r.repeat(6, func(i int) {
		// With the source frozen, a backend that drains or resets what was cancelled has several of those to do at once.
		reads := []*read{c.startAndHoldMidway(span{0, 8 * mib})}
		for j := range 1 + i%3 {
			if r.cancel(reads[j]) {
				r.skipf("it cannot cancel")
			}
			reads = append(reads, c.fill(span{0, []int{256 * kib, 8 * mib}[i/3%2]}))
			c.reader.settleDown()
		}
		c.source.thaw()
		reads[len(reads)-1].mustSucceed()
		readAtOnce(route{c, span{8 * mib, 16 * mib}})
		r.must(c.reader.verify())
	})
}

func checkCancelInRedial(r *rig) {
	const count, size = 4, 256 * kib
	c := r.longPair()
	r.repeat(count, func(round int) {
		froze := time.Now()
		c.source.freeze()
		first := c.fill(span{0, 32 * mib}) // on every stream that it has
		if c.reader.settleDown(); r.cancel(first) {
			r.skipf("it cannot cancel")
		}
		var reads []*read
		for i := range count {
			reads = append(reads, c.fill(span{i * size, (i + 1) * size}))
			c.reader.settleDown()
		}
		i := round % count
		reads[i].cancel()
		c.reader.settleDown()
		if c.source.thaw(); r.settle(reads[i]) {
			r.skipf("it cannot cancel")
		}
		r.succeedUnlessLate(froze, slices.Delete(reads, i, i+1)...)
	})
}
