package conformance

import (
	"fmt"
	"time"
)

var leakChecks = []Check{
	{Name: "leaks", run: checkLeaks,
		Rule: "Dialing, reading and closing in a loop leaves no descriptors, mappings, threads, goroutines or memory on either side."},
	{Name: "leaks-reads", run: checkLeaksOfReads,
		Rule: "70,000 reads on one connection all arrive, and leak nothing."},
	{Name: "leaks-cancels", run: checkLeaksOfCancels,
		Rule: "Hundreds of cancelled reads leak nothing, and after each the connection works."},
	{Name: "leaks-dials", run: checkLeaksOfDials, Waivable: true,
		Rule: "Dials that fail or are cancelled leak nothing."},
	{Name: "leaks-cuts", run: checkLeaksOfCuts,
		Rule: "Connections that break in a dial or a read leak nothing."},
	{Name: "leaks-peers", run: checkLeaksOfPeers, Waivable: true,
		Rule: "Peers that come, read, are read and die leave nothing behind."},
}

const fencedAnyway = "the plugin is fenced then, which frees all"

func checkLeaks(r *rig) {
	r.delayCollections()
	first := r.pair(8 * mib)
	first.hangUp()
	reader, source := first.reader, first.source
	r.expectNoLeak("connections", 300, []*node{reader, source}, func(i int) {
		c := reader.dial(source)
		switch i % 3 { // a backend may open more streams for more reads
		case 1:
			c.mustRead()
		case 2:
			readAtOnce(route{c, span{0, mib}})
		}
		c.hangUp()
	})
}

func checkLeaksOfReads(r *rig) {
	const batch, enough = 100, 700
	c := r.pair(mib) // with delayCollections, a plugin that leaks this often would spend its time collecting
	reads := make([]*read, batch)
	r.expectNoLeak(fmt.Sprint("times ", batch, " reads"), enough, []*node{c.reader, c.source}, func(int) {
		for i := range reads {
			reads[i] = c.start(list(segment{r.rand.IntN(mib - 64), i * 64, 1 + r.rand.IntN(63)}))
		}
		c.pingBoth()
		mustSucceed(reads)
	})
}

func checkLeaksOfCancels(r *rig) {
	r.delayCollections()
	c := r.pair(8 * mib)
	nodes := []*node{c.reader, c.source}
	end := func(reads ...*read) {
		for _, d := range reads {
			d.cancel()
		}
		r.answered(5*time.Millisecond, reads...)
		c.source.thaw()
		if r.reclaimAll(reads...) {
			r.skipf("it cannot cancel: " + fencedAnyway)
		}
		c.copy(list(segment{0, 0, 100}))
	}
	r.expectNoLeak("cancels of reads that had not begun", 300, nodes, func(int) {
		c.source.freeze()
		var reads []*read
		for i := range 4 {
			reads = append(reads, c.start(list(segment{i * kib, i * kib, kib})))
		}
		c.reader.settleBriefly()
		end(reads...)
	})
	r.expectNoLeak("cancels in mid-read", plenty, nodes, func(int) {
		d := c.start(list(segment{0, 0, 8 * mib}))
		d.awaitFirstByte()
		end(d)
	})
	// A cancel that comes with the read, or with its end.
	r.expectNoLeak("cancels at any moment", 200, nodes, func(i int) {
		d := c.start(list(segment{0, 0, 64 * kib}))
		for began := time.Now(); time.Since(began) < time.Duration(i%20)*15*time.Microsecond; {
		}
		end(d)
	})
}

func checkLeaksOfDials(r *rig) {
	r.delayCollections()
	nodes := r.start(r.sink("the reader", mib), r.source("the source", mib), r.source("the dead source", mib))
	reader, source, dead := nodes[0], nodes[1], nodes[2]
	dead.killAndReserve()
	fail := func(address []byte) func(int) {
		return func(int) {
			c := reader.startDial(dead, address)
			r.within(10*time.Millisecond, c.done, c.String())
			c.cancelDial()
		}
	}
	r.expectNoLeak("dials to a garbage address", 300, nodes[:1], fail([]byte{0xff}))
	r.expectNoLeak("dials to a dead peer", 300, nodes[:1], fail(dead.plugin.Address))
	r.expectNoLeak("cancelled dials", plenty, nodes[:2], func(int) {
		source.freeze()
		c := reader.startDial(source, source.plugin.Address)
		reader.settleBriefly()
		c.cancelDial()
		source.thaw()
		source.ping()
	})
	reader.dial(source).mustRead()
}

func checkLeaksOfCuts(r *rig) {
	r.delayCollections()
	c := r.networkPair(mib)
	nodes := []*node{c.reader, c.source}
	groups := r.points(c)
	if c.source.overDatagrams() { // a loss in a dial, or at a read's end, takes a timeout to mend
		groups = groups[len(groups)-1:]
	}
	for _, group := range groups {
		r.expectNoLeak("connections that were cut, such as "+group[0].String()+",", 100, nodes, func(i int) {
			if r.cutAt(c, group[i/2%len(group)], []func(link){link.finish, link.reset}[i%2]) {
				r.skipf("it cannot stop a read: " + fencedAnyway)
			}
		})
	}

	// The source's address now leads to a plugin with another key.
	other := r.start(r.source("the other source", mib))[0]
	ports := other.bound()
	for i, at := range c.source.bound() {
		for _, relay := range r.network.relays {
			if relay.to == at && i < len(ports) {
				relay.listener.Close()
				relay.to = ports[i]
				r.must(r.network.open(relay))
			}
		}
	}
	c.hangUp()
	r.expectNoLeak("dials that met the wrong plugin", 100, []*node{c.reader, other}, func(int) {
		wrong := c.reader.startDial(c.source, c.source.plugin.Address)
		if r.within(noticeTime, wrong.done, wrong.String()) && wrong.err == nil && wrong.mayRead() {
			r.skipf("it cannot stop a read: " + fencedAnyway)
		}
		wrong.cancelDial()
	})
}

func checkLeaksOfPeers(r *rig) {
	r.delayCollections()
	hub := r.start(r.dense("the hub", 9*mib, 8*mib))[0]
	memory, unnoticed := r.dense("the peer", 9*mib, mib), false
	r.expectNoLeak("peers", 80, []*node{hub}, func(i int) {
		peer := r.start(memory)[0]
		c := hub.dial(peer)
		c.fill(hub.blanks[0]).mustSucceed()
		theirs := peer.dial(hub).start(list(segment{0, mib, 8 * mib}))
		theirs.awaitFirstByte()
		peer.freeze()
		d := c.fill(hub.blanks[0])
		hub.settleBriefly()
		peer.kill()
		theirs.reclaim()
		if unnoticed = unnoticed || !r.answered(noticeTime, d); unnoticed { // its host would cancel
			d.cancel()
		}
		if r.reclaimAll(d) {
			r.skipf("it cannot stop a read from a dead peer: " + fencedAnyway)
		}
		c.hangUp()
	})
}
