package conformance

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// These mostly wait, and so run beside the others.
var timeChecks = []Check{
	{Name: "idle-connection", run: checkIdleConnection, slow: true,
		Rule: "A connection works after any time without a read, and an address after any time without a dial."},
	{Name: "busy-connection", run: checkBusyConnection, slow: true,
		Rule: "A connection that is used all the time goes on working."},
	{Name: "patience", run: checkPatience, slow: true,
		Rule: "A dial or read succeeds although its source, or its reader, stands still for 3.5 s."},
	{Name: "slow-link", run: checkSlowLink, slow: true,
		Rule: "A read whose bytes keep arriving succeeds, however long it takes."},
	{Name: "long-freeze", run: checkLongFreeze, slow: true,
		Rule: "A read that gives up on a frozen peer is not reported ok, and writes nothing when the peer wakes."},
	{Name: "late-write-later", run: checkLateWriteLater, slow: true,
		Rule: "Nothing is written long after a read has succeeded, failed or been cancelled."},
	{Name: "idle-later", run: checkIdleLater, slow: true, Waivable: true,
		Rule: "A plugin still uses less than a tenth of a core once its timeouts have told it that a peer has died."},
	{Name: "silent-strangers", run: checkSilentStrangers, slow: true, Waivable: true,
		Rule: "A stranger who says nothing does not keep a connection for ever."},
}

// patience is the stall time of a host by default, less a margin. A plugin gives up no sooner.
const patience = 4500 * time.Millisecond

func checkIdleConnection(r *rig) {
	type idler struct {
		conn *conn
		time time.Duration
	}
	var idlers []idler
	// The longest has its own plugins, in case all connections to a peer share something.
	short, long := r.pair(4*mib), r.pair(4*mib)
	for _, share := range []float64{0.05, 0.2, 0.4, 1} {
		first := map[bool]*conn{false: short, true: long}[share == 1]
		used, unused := first.reader.dial(first.source), first.reader.dial(first.source)
		readAtOnce(route{used, first.reader.all()})
		idle := time.Duration(share * float64(r.Long))
		idlers = append(idlers, idler{used, idle}, idler{unused, idle})
	}
	began := time.Now()
	for _, i := range idlers {
		r.pause(i.time - time.Since(began))
		r.during = "after " + i.time.String() + " without a read"
		readAtOnce(route{i.conn, i.conn.reader.all()})
	}
	long.reader.dial(long.source).mustRead()
}

func checkBusyConnection(r *rig) {
	c := r.pair(mib)
	// A read should be under way whenever a deadline falls. Reading without pause would take a
	// core, so the source is mostly frozen, with the next reads waiting.
	for began := time.Now(); time.Since(began) < r.Long; {
		r.during = "after " + time.Since(began).Round(time.Second).String() + " of use"
		froze := time.Now()
		c.source.freeze()
		reads := []*read{c.fill(span{0, 64 * kib}), c.fill(span{64 * kib, 128 * kib})}
		r.pause(100 * time.Millisecond)
		c.source.thaw()
		if !r.succeedUnlessLate(froze, reads...) {
			return
		}
	}
}

// succeedUnlessLate is mustSucceed for reads that have been held up since a time. On a machine so
// busy that the plugin was right to give up, it leaves the check incomplete and returns false.
func (r *rig) succeedUnlessLate(since time.Time, reads ...*read) bool {
	for _, d := range reads {
		if d.wait(); !d.ok() && r.isLate(since, d.err) {
			r.settle(reads...)
			return false
		}
	}
	mustSucceed(reads)
	return true
}

// isLate reports whether the plugin had the right to give up with failure, and if so leaves the check incomplete.
func (r *rig) isLate(since time.Time, failure *pluginpb.Error) bool {
	if time.Since(since) < patience {
		return false
	}
	r.incompletef("the machine is too busy to tell: %s", safelog.Text(failure.Message))
	return true
}

func checkPatience(r *rig) {
	pause := min(3500*time.Millisecond, r.Long)
	nodes := r.start(r.sink("the reader", 32*mib), r.source("the source", 8*mib))
	reader, source := nodes[0], nodes[1]
	c := reader.dial(source)
	c.mustRead()

	r.during = "with the source frozen for " + pause.String()
	began := time.Now()
	reads := c.freezeSourceMidRead(reader.all())
	dial := reader.startDial(source, source.plugin.Address)
	r.pause(pause - time.Since(began))
	source.thaw()
	if r.await(dial.done, "the answer to "+dial.String()); dial.err == nil || !r.isLate(began, dial.err) {
		dial.mustConnect()
	}
	if !r.succeedUnlessLate(began, reads...) {
		return
	}

	r.during = "with the reader frozen for " + pause.String()
	reads, began = reader.freezeWhileOwed(source, reader.dialOne)
	r.pause(pause - time.Since(began))
	reader.thaw()
	r.succeedUnlessLate(began, reads...)
}

func checkSlowLink(r *rig) {
	const size, piece = 4 * mib, 16 * kib // one slice
	first := r.networkPair(size)
	// With little room on the way, the source is sending for as long as the reader is receiving.
	first.source.process().shrinkBuffers()
	c := first.reader.dial(first.source)
	var shared sync.Mutex
	r.network.change(func() {
		r.network.shape = func(w io.Writer, b []byte) (err error) {
			for ; len(b) > 0 && err == nil && r.ctx.Err() == nil; b = b[min(len(b), piece):] {
				shared.Lock()
				time.Sleep(r.Long * time.Duration(min(len(b), piece)) / size)
				shared.Unlock()
				_, err = w.Write(b[:min(len(b), piece)])
			}
			return err
		}
		if c.source.overDatagrams() {
			r.network.shape = narrow(r.Long / size)
		}
	})
	d := c.start(list(segment{0, 0, size}))
	r.during = "on a link that takes " + r.Long.String() + " for it"
	for began := time.Now(); time.Since(began) < r.Long && !r.answered(r.Long/32, d); {
		d.expectHonestProgress()
	}
	r.network.mend()
	d.mustSucceed()
}

func checkLongFreeze(r *rig) {
	c := r.pair(8 * mib)
	c.mustRead()
	small := r.pair(mib) // of one slice, so that no other's error hides its answer
	small.mustRead()
	small.source.freeze()
	reads := [][]*read{c.freezeSourceMidRead(c.reader.all()), {small.fill(span{0, 256 * kib})}}
	dial := small.reader.startDial(small.source, small.source.plugin.Address)
	r.during = "with the source frozen for up to " + r.Long.String()

	deadline := time.Now().Add(r.Long)
	for _, reads := range reads {
		c := reads[0].conn
		if !r.answered(time.Until(deadline), reads...) {
			c.source.thaw()
		}
		if closed(dial.done) {
			r.expectNotUnreachable(dial, "which timed out")
		}
		fenced := r.settle(reads...)
		c.source.thaw()
		r.expectUnchanged(c.reader, watchTime, "its reads had ended and the source woke")
		if !fenced && !c.mayRead() {
			c.reader.dial(c.source).mustRead()
		}
	}
}

func checkLateWriteLater(r *rig) {
	succeeded, cancelled, failed := r.pair(8*mib), r.pair(8*mib), r.pair(8*mib)
	readAtOnce(route{succeeded, succeeded.reader.all()})
	cancelled.mustRead()
	r.cancel(cancelled.freezeSourceMidRead(cancelled.reader.all())...)
	reads := failed.freezeSourceMidRead(failed.reader.all())
	failed.source.killAndReserve()
	r.endOrphanedReads(reads...)

	r.pause(r.Long / 8)
	cancelled.source.thaw()
	r.pause(r.Long / 2)
	succeeded.hangUp()
	cancelled.hangUp()
	failed.hangUp()
	r.pause(r.Long / 4)
	r.during = "in the " + r.Long.String() + " after its reads had ended"
}

func checkIdleLater(r *rig) {
	n := r.veteran()
	r.pause(r.Long * 3 / 4)
	r.expectIdle(n)
}

func checkSilentStrangers(r *rig) {
	source := r.start(r.source("the source", mib))[0]
	if source.overDatagrams() {
		r.skipf("over UDP, a stranger who says nothing has no connection")
	}
	c := r.knock(source.mustHaveDoors()[0])
	r.eventually(r.Long, func() error {
		r.must(c.SetReadDeadline(time.Now().Add(time.Millisecond)))
		if _, err := io.Copy(io.Discard, c); errors.Is(err, os.ErrDeadlineExceeded) {
			return errors.New("the source keeps the connection of a stranger who has said nothing")
		}
		return nil
	})
}
