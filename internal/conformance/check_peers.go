package conformance

import (
	"time"
)

var peerChecks = []Check{
	{Name: "peer-killed", run: checkPeerKilled,
		Rule: "A plugin outlives a peer that is killed in mid-read, reports no wrong bytes as ok, and goes on with other peers."},
	{Name: "peer-closed", run: checkPeerClosed,
		Rule: "A read whose source closes in good order, with bytes still owed, is not reported ok."},
	{Name: "peer-frozen", run: checkPeerFrozen,
		Rule: "A frozen peer holds up no ping, and no dial or read of another peer."},
	{Name: "peer-restarted", run: checkPeerRestarted,
		Rule: "The new address of a restarted peer works at once, and leads to its new memory."},
	{Name: "reader-killed", run: checkReaderKilled,
		Rule: "A source outlives a reader that is killed in mid-read, and goes on serving others."},
	{Name: "source-bounds", run: checkSourceBounds,
		Rule: "A source that is asked for bytes beyond its memory gives none, and goes on serving others."},
	{Name: "reader-frozen", run: checkReaderFrozen,
		Rule: "A reader that freezes in mid-read holds up no other reader of its source."},
}

// Reads that a fault should not affect land in bystanders, and the others in victims.
var bystanders, victims = span{0, 8 * mib}, span{8 * mib, longRead}

func checkPeerKilled(r *rig) {
	nodes := r.start(r.sink("the reader", longRead), r.source("the killed source", 8*mib), r.source("the other source", 8*mib))
	reader, victim, other := nodes[0], nodes[0].dial(nodes[1]), nodes[0].dial(nodes[2])

	reads := victim.freezeSourceMidRead(span{victims.from, victims.to - mib})
	bystander := other.fill(bystanders)
	victim.source.kill()
	bystander.mustSucceed()
	reads = append(reads, victim.fill(span{victims.to - mib, victims.to}))
	fenced := r.endOrphanedReads(reads...)

	if fenced {
		other = reader.restart().dial(other.source)
	} else {
		victim.hangUp()
	}
	other.mustRead()
}

func checkPeerClosed(r *rig) {
	r.repeat(6, func(i int) {
		size := (1 + i%2) * mib // one slice, so that no other's error hides its answer
		c := r.pair(4 * mib)
		c.copy(list(segment{0, 0, 64}))
		d := c.startAndHoldMidway(span{0, size})
		c.reader.freeze()
		c.source.mayExit.Store(true)
		c.source.plugin.Finish()
		c.source.thaw()
		r.within(noticeTime, c.source.plugin.Exited(), c.source.String()+" to exit") // close-frozen judges one that waits
		c.reader.thaw()
		r.endOrphanedReads(d)
		c.reader.kill()
	})
}

func checkPeerFrozen(r *rig) {
	nodes := r.start(r.sink("the reader", longRead), r.source("the frozen source", 8*mib), r.source("the other source", 8*mib))
	reader, stuck := nodes[0], nodes[0].dial(nodes[1])

	// Enough reads to use up whatever a backend shares among its peers.
	const parts = 16
	more := reader.dialMany(stuck.source)
	closing := reader.dial(stuck.source)
	reads := stuck.freezeSourceMidRead(victims.part(0, 4))
	for i := range parts {
		reads = append(reads, stuck.fill(victims.part(1, 4).part(i, parts)))
	}
	for i, c := range more {
		for j := range 2 {
			reads = append(reads, c.start(list(segment{0, victims.part(1, 2).part(2*i+j, 2*len(more)).from, 16 * kib})))
		}
		reader.startDial(stuck.source, stuck.source.plugin.Address)
	}
	closing.hangUp()
	reader.settleDown()
	r.expectUnblocked(reader, nodes[2], stuck.source.String()+" was stopped")

	// A backend may have given up on the peer meanwhile, so these reads need only end.
	stuck.source.thaw()
	r.settle(reads...)
}

// expectUnblocked has reader dial source and read from it, while something else is stuck.
func (r *rig) expectUnblocked(reader, source *node, while string) {
	// A wait that ends only with some timeout of the plugin's is a wait all the same.
	wait := func(a *reply, what string) {
		if limit := min(r.Grace, patience); sleepWithout(limit, func() bool { return closed(a.done) }, reader, source) {
			r.failf("%s did not end, and both plugins slept for %s, while %s", what, limit, while)
		}
	}
	c := reader.startDial(source, source.plugin.Address)
	wait(c.reply, c.String())
	c.mustConnect()
	d := c.fill(bystanders)
	wait(d.reply, d.String())
	d.mustSucceed()
	c.hangUp()
}

func checkPeerRestarted(r *rig) {
	old := r.pair(mib)
	old.mustRead()

	// A host restarts a plugin on the same memory. A peer may dial it before hanging up on the old one.
	old.source.kill()
	c := old.reader.dial(old.source.restart())
	old.hangUp()
	c.mustRead()

	// A host that restarts has new memory, perhaps of another size.
	c.source.kill()
	c.hangUp()
	c = c.reader.dial(r.start(r.source("the restarted source", 2*mib))[0])
	c.mustRead()
}

func checkReaderKilled(r *rig) {
	nodes := r.start(r.sink("the killed reader", longRead), r.sink("the other reader", 8*mib), r.source("the source", 8*mib))
	victim, source := nodes[0], nodes[2]
	other := nodes[1].dial(source)
	for round := range 4 {
		var reads []*read
		if round%2 == 0 { // the source is waiting to send, or else it is sending
			reads, _ = victim.freezeWhileOwed(source, victim.dialOne)
		} else {
			reads = []*read{victim.dial(source).fill(victim.all())}
		}
		bystander := other.fill(bystanders)
		if round%2 == 1 {
			reads[0].awaitFirstByte()
		}
		victim.kill()
		reads[0].reclaim()
		bystander.mustSucceed()
		other.mustRead()
		victim = victim.restart()
	}
	victim.dial(source).mustRead()
}

func checkSourceBounds(r *rig) {
	nodes := r.start(r.sink("the misled reader", mib), r.sink("the other reader", mib), r.source("the source", mib))
	misled, source := nodes[0], nodes[2]
	other := nodes[1].dial(source)
	for _, s := range []segment{{mib - 63, 0, 64 * kib}, {64 * mib, 0, 64}} {
		misled.mayExit.Store(true) // it may trust its host
		c := misled.startDialOfSize(source, source.plugin.Address, gib)
		if r.await(c.done, "the answer to "+c.String()); c.err != nil {
			continue
		}
		d := c.start(list(s))
		for began := time.Now(); !closed(misled.sessionEnded) && time.Since(began) < noticeTime && !r.answered(time.Millisecond, d); {
		}
		if d.ok() {
			r.failf("a read of %+v from a source of %d bytes was reported ok", s, mib)
		}
		misled.kill()
		d.reclaim()
		other.mustRead()
		misled = misled.restart()
	}
}

func checkReaderFrozen(r *rig) {
	nodes := r.start(r.sink("the frozen reader", plenty*owed), r.sink("the other reader", 8*mib), r.source("the source", 8*mib))
	frozen, source := nodes[0], nodes[2]
	reads, _ := frozen.freezeWhileOwed(source, frozen.dialMany)
	r.expectUnblocked(nodes[1], source, frozen.String()+" was stopped")
	frozen.thaw()
	r.settle(reads...)
}

// dialOne is dialMany for one connection.
func (n *node) dialOne(source *node) []*conn {
	c := n.dial(source)
	c.copy(list(segment{0, n.blanks[0].from, 64}))
	return []*conn{c}
}

// freezeWhileOwed freezes n while source has more to send it than sockets hold, on each connection that dial makes.
// It returns the reads, which fill n's memory, and when they began to be held up.
func (n *node) freezeWhileOwed(source *node, dial func(*node) []*conn) (reads []*read, since time.Time) {
	source.process().shrinkBuffers()
	conns := dial(source)
	source.process().shrinkBuffers() // it may have set its own on each socket
	n.process().shrinkBuffers()
	since = time.Now()
	source.freeze()
	for i, c := range conns {
		reads = append(reads, c.fill(n.blanks[0].part(i, len(conns))))
	}
	n.settleDown() // it has asked
	n.freeze()
	source.thaw()
	source.settleDown() // it is stuck
	return reads, since
}
