package conformance

import (
	"slices"
	"time"
)

var stopChecks = []Check{
	{Name: "late-write-success", run: checkLateWriteSuccess,
		Rule: "When a read is reported ok, all its bytes have landed and none is written again."},
	{Name: "late-write-error", run: checkLateWriteError,
		Rule: "Nothing is written after a read has failed, unless its error is ErrNotStopped."},
	{Name: "late-write-cancel", run: checkLateWriteCancel,
		Rule: "Nothing is written after the reply to a cancelled read, unless it is ErrNotStopped."},
	{Name: "late-write-hangup", run: checkLateWriteHangup,
		Rule: "A hangup ends a connection's reads as a cancel does."},
	{Name: "late-write-fence", run: checkLateWriteFence,
		Rule: "Nothing is written after the reader's plugin has been killed."},
	{Name: "read-after-cancel", run: checkReadAfterCancel,
		Rule: "A connection works after a cancel, and the next reads get none of the cancelled read's bytes."},
	{Name: "cancel-redial", run: checkCancelRedial, Waivable: true,
		Rule: "A backend that can cancel a read from a frozen peer can also cancel those that first have to connect."},
	{Name: "cancel-one", run: checkCancelOne,
		Rule: "A cancel harms no other read, and a hangup no other connection."},
}

// longRead is the size of a read that takes even the fastest backend a few milliseconds.
const longRead = 64 * mib

// longPair returns a connection that has been used, to a reader with room for a long read.
func (r *rig) longPair() *conn {
	nodes := r.start(r.sink("the reader", longRead), r.source("the source", 8*mib))
	c := nodes[0].dial(nodes[1])
	c.mustRead()
	return c
}

func checkLateWriteSuccess(r *rig) {
	c := r.longPair()
	for _, size := range []int{16 * mib, 4 * mib, mib, 64 * kib} {
		d := c.fill(span{0, size})
		d.wait()
		c.reader.freeze()
		d.mustSucceed()
		c.reader.thaw()
	}
	r.expectUnchanged(c.reader, watchTime, "a read was reported ok")
}

func checkLateWriteError(r *rig) {
	c := r.longPair()
	reads := c.freezeSourceMidRead(c.reader.all())
	c.source.kill()
	r.endOrphanedReads(reads...)
	if allOK(reads) {
		r.notef("no read failed, since it needs no help from the source's process")
	}
	r.expectUnchanged(c.reader, watchTime, "the source was killed and its reads had ended")
}

func checkLateWriteCancel(r *rig) {
	// First with a source that goes on sending. The cancel races the read, so it gets several tries.
	c := r.longPair()
	for try := range 6 {
		d := c.fill(c.reader.all())
		if try%2 == 0 {
			d.awaitFirstByte()
		}
		fenced := r.cancel(d)
		r.expectUnchanged(c.reader, 10*time.Millisecond, "a cancelled read had ended")
		if fenced {
			c = c.restartBoth()
			break
		}
	}

	// Then with one that holds its bytes back until the reads are over.
	r.cancel(c.freezeSourceMidRead(c.reader.all())...)
	c.source.thaw()
	r.expectUnchanged(c.reader, watchTime, "a cancelled read had ended")
}

func checkLateWriteHangup(r *rig) {
	c := r.longPair()
	reads := c.freezeSourceMidRead(c.reader.all())
	c.hangUp()
	r.reclaimAll(reads...)
	c.source.thaw()
	r.expectUnchanged(c.reader, watchTime, "a hangup had ended the reads")

	// With one slice, the reply is the backend's own.
	c = r.pair(mib)
	r.reclaimAll(c.hangUpMidRead())
	c.source.thaw()
	r.expectUnchanged(c.reader, watchTime/3, "a hangup had ended a read")
}

// hangUpMidRead hangs up on a small read from a source that it leaves frozen.
func (c *conn) hangUpMidRead() *read {
	c.mustRead()
	c.source.freeze()
	d := c.fill(span{0, 256 * kib})
	c.reader.settleDown()
	c.hangUp()
	return d
}

func checkLateWriteFence(r *rig) {
	c := r.longPair()
	reads := c.freezeSourceMidRead(c.reader.all())
	c.fence()
	for _, d := range reads {
		d.reclaim()
	}
	c.source.thaw()
	r.expectUnchanged(c.reader, watchTime, "the reader's plugin was killed")
}

func checkReadAfterCancel(r *rig) {
	c := r.longPair()
	cancelled, next := span{0, longRead - 8*mib}, span{longRead - 8*mib, longRead}
	readOn := func(fenced bool) {
		c.source.thaw()
		if fenced {
			c = c.restartBoth()
		}
		readAtOnce(route{c, next}) // several, to meet every stream that the backend keeps
	}

	d := c.fill(cancelled)
	d.awaitFirstByte()
	readOn(r.cancel(d))

	reads := c.freezeSourceMidRead(cancelled)
	for _, d := range reads {
		d.cancel()
	}
	if !r.answeredSoon(cancelTime/10, reads...) {
		c.source.thaw() // a backend that waits for its bytes keeps its connection this way
	}
	readOn(r.reclaimAll(reads...))
}

func checkCancelRedial(r *rig) {
	c := r.longPair()
	c.source.freeze()
	for round := range 12 { // each cancel may cost it a stream
		d := c.fill(span{0, []int{256 * kib, 32 * mib}[round/6]})
		c.reader.settleDown()
		d.cancel()
		switch answered := r.answeredSoon(cancelTime, d) && d.stopped(); {
		case answered:
			d.reclaim()
		case round == 0:
			r.reclaimAll(d)
			return
		case !r.answered(min(r.Grace, noticeTime), d) || !d.stopped():
			r.failf("it stopped %d cancelled reads from a frozen source, but not the next", round)
		default:
			d.reclaim()
		}
	}
}

func checkCancelOne(r *rig) {
	const count = 8
	c := r.longPair()
	for round := range 12 {
		// A small read is one slice, so several are in the backend together. A large one has several there.
		size, hangUp := []int{256 * kib, 6 * mib}[round%2], round >= 8
		other := c.reader.dial(c.source)
		other.mustRead()
		c.shrinkBuffers()
		c.source.freeze()
		var reads []*read
		for i := range count {
			reads = append(reads, []*conn{c, other}[i/(count-1)].fill(span{i * size, (i + 1) * size}))
		}
		c.reader.settleDown()
		i := round / 2 % 2
		if hangUp {
			i = count - 1
		}
		victim := reads[i]
		if round%8 >= 4 || round >= 10 {
			c.letSomeBytesLand(victim)
		}
		if hangUp {
			other.hangUp()
		} else {
			victim.cancel()
		}
		c.reader.settleDown()
		c.source.thaw()
		if r.settle(victim) {
			for _, d := range reads {
				d.reclaim()
			}
			return
		}
		mustSucceed(slices.Delete(reads, i, i+1))
		other.hangUp()
	}
}
