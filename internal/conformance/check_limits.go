package conformance

import (
	"time"
)

// In these, so many operations are held open at once that a table, a pool or a queue of any usual size runs out.
var limitChecks = []Check{
	{Name: "held-reads", run: checkHeldReads,
		Rule: "Reads on 300 connections can wait for one source at the same time, and all arrive when it goes on."},
	{Name: "held-dials", run: checkHeldDials,
		Rule: "300 dials can wait for one source at the same time. Those that are cancelled harm no other, and leave room for more."},
	{Name: "held-answers", run: checkHeldAnswers,
		Rule: "A source can owe bytes on 300 connections at the same time, and all arrive when their reader goes on."},
}

// plenty is more than the usual sizes of a table, up to 256.
const plenty = 300

// dialMany returns plenty of connections that have been used, or as many as there is time for.
func (n *node) dialMany(source *node) (conns []*conn) {
	const batch = 20
	n.rig.repeatExactly(plenty/batch, func(int) {
		for range batch {
			conns = append(conns, n.startDial(source, source.plugin.Address))
		}
		var reads []*read
		for i, c := range conns[len(conns)-batch:] {
			c.mustConnect()
			reads = append(reads, c.start(list(segment{0, n.blanks[0].from + i*64, 64}))) // for a backend that connects late
		}
		mustSucceed(reads)
	})
	return conns
}

func checkHeldReads(r *rig) {
	const share = 16 * kib
	nodes := r.start(r.sink("the reader", 2*plenty*share), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]
	conns := reader.dialMany(source)
	for range 2 { // the first time may have used something up
		froze := time.Now()
		source.freeze()
		var reads []*read
		for i, c := range conns {
			reads = append(reads, c.start(list(segment{i * 1000, i * share, share})))
		}
		reader.settleDown()
		source.thaw()
		if !r.succeedUnlessLate(froze, reads...) {
			return
		}
	}
}

func checkHeldDials(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]
	for _, cancelled := range []int{plenty - 10, 0} {
		froze := time.Now()
		source.freeze()
		var conns []*conn
		for range plenty {
			conns = append(conns, reader.startDial(source, source.plugin.Address))
		}
		reader.settleDown()
		r.rand.Shuffle(plenty, func(i, j int) { conns[i], conns[j] = conns[j], conns[i] })
		for _, c := range conns[:cancelled] {
			c.hangUp()
		}
		for _, c := range conns[:cancelled] {
			c.cancelDial()
		}
		source.thaw()
		for i, c := range conns[cancelled:] {
			if r.await(c.done, "the answer to "+c.String()); c.err != nil && r.isLate(froze, c.err) {
				return
			}
			c.mustConnect()
			c.copy(list(segment{i, 0, 64}))
		}
		for _, c := range conns[cancelled:] {
			c.hangUp()
		}
	}
}

func checkHeldAnswers(r *rig) {
	nodes := r.start(r.sink("the reader", plenty*owed), r.source("the source", 8*mib))
	reader, source := nodes[0], nodes[1]
	reads, froze := reader.freezeWhileOwed(source, reader.dialMany)
	reader.thaw()
	r.succeedUnlessLate(froze, reads...)
	reader.dial(source).mustRead()
}
