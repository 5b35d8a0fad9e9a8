package conformance

import (
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

var peerChecks = []Check{
	{Name: "peer-killed", run: checkPeerKilled,
		Rule: "A plugin outlives a peer that is killed in mid-read, reports no wrong bytes as ok, and goes on with other peers."},
	{Name: "peer-frozen", run: checkPeerFrozen,
		Rule: "A frozen peer holds up no ping, and no dial or read of another peer."},
	{Name: "peer-restarted", run: checkPeerRestarted,
		Rule: "The new address of a restarted peer works at once, and leads to its new memory."},
	{Name: "reader-killed", run: checkReaderKilled,
		Rule: "A source outlives a reader that is killed in mid-read, and goes on serving others."},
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

	for _, d := range reads {
		if closed(d.done) && d.err != nil && d.err.Kind == pluginpb.Error_KIND_UNSPECIFIED {
			r.notef("does not report a dead peer as ErrPeerGone, but as %q", safelog.Text(d.err.Message))
			break
		}
	}
	if fenced {
		other = reader.restart().dial(other.source)
	} else {
		victim.hangUp()
	}
	other.mustRead()
}

func checkPeerFrozen(r *rig) {
	nodes := r.start(r.sink("the reader", longRead), r.source("the frozen source", 8*mib), r.source("the other source", 8*mib))
	reader, stuck := nodes[0], nodes[0].dial(nodes[1])

	// Enough reads to use up whatever a backend shares among its peers.
	const parts = 16
	reads := stuck.freezeSourceMidRead(victims.part(0, 2))
	for i := range parts {
		reads = append(reads, stuck.fill(victims.part(1, 2).part(i, parts)))
	}
	reader.startDial(stuck.source, stuck.source.plugin.Address)
	reader.ping()
	r.expectUnblocked(reader, nodes[2], stuck.source)

	// A backend may have given up on the peer meanwhile, so these reads need only end.
	stuck.source.thaw()
	for _, d := range reads {
		d.wait()
	}
	r.reclaimAll(reads...)
}

// expectUnblocked has reader dial source and read from it, while another plugin is frozen.
func (r *rig) expectUnblocked(reader, source, frozen *node) {
	wait := func(a *reply, what string) {
		if !r.within(r.Grace, a.done, what) {
			r.failf("%s did not end within %s while %s was stopped", what, r.Grace, frozen)
		}
	}
	c := reader.startDial(source, source.plugin.Address)
	wait(c.reply, c.String())
	c.mustConnect()
	d := c.fill(bystanders)
	wait(d.reply, d.String())
	d.mustSucceed()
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
	for range 3 {
		d := victim.dial(source).fill(victim.all())
		bystander := other.fill(bystanders)
		d.awaitFirstByte()
		victim.kill()
		d.reclaim()
		bystander.mustSucceed()
		other.mustRead()
		victim = victim.restart()
	}
	victim.dial(source).mustRead()
}

func checkReaderFrozen(r *rig) {
	nodes := r.start(r.sink("the frozen reader", longRead), r.sink("the other reader", 8*mib), r.source("the source", 8*mib))
	frozen, source := nodes[0], nodes[2]
	d := frozen.dial(source).fill(frozen.all())
	d.awaitFirstByte()
	frozen.freeze()
	r.expectUnblocked(nodes[1], source, frozen)

	frozen.thaw()
	d.wait()
	r.reclaimAll(d)
}
