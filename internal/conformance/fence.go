package conformance

import (
	"slices"
	"time"
)

const (
	// cancelTime is how long a host lets a cancelled read go unanswered before it fences.
	cancelTime = time.Second
	// noticeTime is how long a plugin gets to find out by itself that a peer is not there. A host
	// does not depend on that, so running out of it is no failure.
	noticeTime = 2 * time.Second
	// watchTime is how long blocks that were given back are watched.
	watchTime = 150 * time.Millisecond
)

// answered reports whether all the reads get their replies within limit.
func (r *rig) answered(limit time.Duration, reads ...*read) bool {
	deadline := time.Now().Add(limit)
	for _, d := range reads {
		if !r.within(time.Until(deadline), d.done, "the reply to "+d.String()) {
			return false
		}
	}
	return true
}

// answeredSoon is answered, made fair on a busy machine: the clock starts when the reader has taken
// all its commands, and after a timeout it looks once more when a ping shows that the reader runs.
func (r *rig) answeredSoon(limit time.Duration, reads ...*read) bool {
	if r.answered(limit/10, reads...) {
		return true
	}
	reader := reads[0].conn.reader
	reader.ping()
	if r.answered(limit, reads...) {
		return true
	}
	reader.ping()
	return r.answered(limit/10, reads...)
}

// cancel cancels reads of one reader and takes their blocks back.
func (r *rig) cancel(reads ...*read) (fenced bool) {
	for _, d := range reads {
		d.cancel()
	}
	return r.reclaimAll(reads...)
}

// reclaimAll reclaims the blocks of reads that have failed or been cancelled, as early as a host
// may: upon their replies, or else after the fence. It reports whether the fence was needed.
func (r *rig) reclaimAll(reads ...*read) (fenced bool) {
	reader := reads[0].conn.reader
	switch {
	case !r.answeredSoon(cancelTime, reads...):
		r.notef("cannot cancel: it waits to be fenced")
		fenced = true
	case slices.ContainsFunc(reads, func(d *read) bool { return !d.stopped() }):
		r.notef("cannot cancel: it answers ErrNotStopped")
		fenced = true
	}
	if fenced {
		reads[0].conn.fence()
	} else {
		// Freeze the plugin, so that any write still pending lands after the wipe and is detected.
		reader.freeze()
		defer reader.thaw()
	}
	for _, d := range reads {
		d.reclaim()
	}
	return fenced
}

// settle waits for reads that may succeed or fail, and reclaims their blocks.
func (r *rig) settle(reads ...*read) (fenced bool) {
	for _, d := range reads {
		d.wait()
	}
	return r.reclaimAll(reads...)
}

// endOrphanedReads ends reads whose source has died, and reclaims their blocks.
func (r *rig) endOrphanedReads(reads ...*read) (fenced bool) {
	if r.answered(noticeTime, reads...) {
		return r.reclaimAll(reads...)
	}
	r.notef("does not notice within %s that a peer is gone", noticeTime)
	return r.cancel(reads...)
}

// expectUnchanged fails if reader's memory changes within limit, now that all its reads are over.
func (r *rig) expectUnchanged(reader *node, limit time.Duration, after string) {
	r.pause(limit)
	for _, n := range r.nodes {
		if !n.frozen {
			n.ping() // on a busy machine it may not have run during the pause
		}
	}
	if err := reader.verify(); err != nil {
		r.failf("after %s, %v", after, err)
	}
}

// fence kills c's reader in mid-read. Whether the source survives that is for the check
// reader-killed to judge, so that one flaw fails one check.
func (c *conn) fence() {
	c.source.mayExit.Store(true)
	c.reader.kill()
}

// restartBoth replaces both plugins of a connection that has been fenced, and connects the new ones.
func (c *conn) restartBoth() *conn {
	c.source.kill()
	nodes := c.rig.start(c.reader.memory, c.source.memory)
	return nodes[0].dial(nodes[1])
}

// restart returns a new plugin on the memory of one that has been killed.
func (n *node) restart() *node { return n.rig.start(n.memory)[0] }

func (c *conn) shrinkBuffers() {
	c.source.process().shrinkBuffers()
	c.reader.process().shrinkBuffers()
}

// letSomeBytesLand has the two plugins run in turn, so that no read can race to its end, until some of d's bytes
// have landed. c's source is frozen before and after. A read that needs no help from that process is over by then.
func (c *conn) letSomeBytesLand(d *read) {
	for began := time.Now(); ; c.reader.thaw() {
		if c.reader.settleDown(); closed(d.done) || d.hasBegun() || time.Since(began) > patience/3 {
			return
		}
		c.reader.freeze()
		c.source.thaw()
		c.source.settleDown()
		c.source.freeze()
	}
}

// startAndHoldMidway starts a read into dst, and leaves c's source frozen while it owes some of the bytes.
func (c *conn) startAndHoldMidway(dst span) *read {
	c.shrinkBuffers()
	c.source.freeze()
	d := c.fill(dst)
	c.letSomeBytesLand(d)
	return d
}

// freezeSourceMidRead starts two reads into dst and leaves c's source frozen. The first is partly done, and the
// second has not begun.
func (c *conn) freezeSourceMidRead(dst span) []*read {
	reads := []*read{c.startAndHoldMidway(dst.part(0, 2)), c.fill(dst.part(1, 2))}
	c.reader.settleDown()
	return reads
}

func allOK(reads []*read) bool {
	return !slices.ContainsFunc(reads, func(d *read) bool { return !d.ok() })
}
