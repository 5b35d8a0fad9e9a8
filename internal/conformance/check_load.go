package conformance

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

var loadChecks = []Check{
	{Name: "many-reads", run: checkManyReads,
		Rule: "256 reads at once on one connection each get their own bytes."},
	{Name: "many-peers", run: checkManyPeers,
		Rule: "A plugin reads from four peers at once, and four read from it at once."},
	{Name: "both-directions", run: checkBothDirections,
		Rule: "Two plugins dial and read from each other at the same time."},
	{Name: "own-address", run: checkOwnAddress,
		Rule: "A plugin can dial its own address and read its own memory."},
	{Name: "many-connections", run: checkManyConnections,
		Rule: "300 connections to one peer are open and read at once."},
	{Name: "crowd", run: checkCrowd,
		Rule: "72 peers read from one plugin, and it from them, at once."},
	{Name: "volume", run: checkVolume,
		Rule: "One connection carries more than 4 GiB."},
}

func checkManyReads(r *rig) {
	const count = 256
	c := r.pair(32 * mib)
	for range 2 {
		reads := make([]*read, count)
		for i := range reads {
			reads[i] = c.start(r.scatter(c.source.all(), c.reader.all().part(i, count), 1, 32*kib, 1))
		}
		mustSucceed(reads)
	}
}

func checkManyPeers(r *rig) {
	const peers, share = 4, 4 * mib
	memories := []*memory{r.dense("the hub", (1+peers)*share, share)}
	for i := range peers {
		memories = append(memories, r.dense(fmt.Sprintf("peer %d", i+1), 2*share, share))
	}
	nodes := r.start(memories...)
	hub := nodes[0]

	var routes []route
	for i, peer := range nodes[1:] {
		routes = append(routes,
			route{hub.startDial(peer, peer.plugin.Address), hub.blanks[0].part(i, peers)},
			route{peer.startDial(hub, hub.plugin.Address), peer.blanks[0]})
	}
	readAtOnce(routes...)
}

func checkBothDirections(r *rig) {
	nodes := r.start(r.dense("peer 1", 32*mib, 8*mib), r.dense("peer 2", 32*mib, 8*mib))
	a, b := nodes[0], nodes[1]
	readAtOnce(
		route{a.startDial(b, b.plugin.Address), a.blanks[0]},
		route{b.startDial(a, a.plugin.Address), b.blanks[0]})
}

func checkOwnAddress(r *rig) {
	n := r.start(r.dense("the only peer", 5*mib, mib))[0]
	readAtOnce(route{n.startDial(n, n.plugin.Address), n.blanks[0]})
}

func checkManyConnections(r *rig) {
	const batch, share = 50, 16 * kib
	first := r.pair(32 * mib)
	var conns []*conn
	r.repeatExactly(plenty/batch, func(int) {
		for range batch {
			conns = append(conns, first.reader.startDial(first.source, first.source.plugin.Address))
			first.pingBoth()
		}
		for _, c := range conns {
			c.mustConnect()
		}
	})
	// Half are closed while the others read, and then those read again.
	for step := 1; step <= 2; step++ {
		var reads []*read
		for i, c := range conns {
			if i%step == 0 {
				reads = append(reads, c.start(list(segment{i * 1000, i * share, share})))
			} else {
				c.hangUp()
			}
			first.pingBoth()
		}
		mustSucceed(reads)
	}
	first.mustRead()
}

// pingBoth has both ends describe themselves while they work, as their hosts would.
func (c *conn) pingBoth() {
	c.reader.startPing(pluginpb.Ping_INSPECT_UNSPECIFIED)
	c.source.startPing(pluginpb.Ping_INSPECT_UNSPECIFIED)
}

func checkCrowd(r *rig) {
	const batch, most, share = 4, 18, 192 * kib
	hub := r.start(r.dense("the hub", (1+most*batch)*share, share))[0]
	var routes []route
	r.repeatExactly(most, func(i int) {
		var memories []*memory
		for j := range batch {
			memories = append(memories, r.dense(fmt.Sprintf("peer %d", i*batch+j+1), 2*share, share))
		}
		for j, peer := range r.start(memories...) {
			at := (1 + i*batch + j) * share
			routes = append(routes, route{hub.dial(peer), span{at, at + share}}, route{peer.dial(hub), peer.blanks[0]})
		}
	})
	// The hub is frozen until all have asked, so that it has them all at once however the machine runs them.
	froze := time.Now()
	hub.freeze()
	var reads []*read
	for _, route := range routes {
		reads = append(reads, route.conn.fill(route.dst))
	}
	for _, n := range r.nodes[1:] {
		n.ping()
	}
	hub.thaw()
	if r.succeedUnlessLate(froze, reads...) {
		for _, route := range routes { // the first may have had to make room for the last
			route.conn.fill(route.dst).mustSucceed()
		}
	}
}

func checkVolume(r *rig) {
	const size = 16 * mib
	c := r.pair(size)
	r.repeatUpTo(4*gib/size+8, 2*4*gib/size+8, func(int) { c.copy(list(segment{0, 0, size})) }) // if it has two streams, on each
}

// A route is a connection that is being dialed, and the place for what it reads.
type route struct {
	conn *conn
	dst  span
}

func readAtOnce(routes ...route) {
	for _, route := range routes {
		route.conn.mustConnect()
	}
	const each = 4
	var reads []*read
	for i := range each {
		for _, route := range routes {
			reads = append(reads, route.conn.fill(route.dst.part(i, each)))
		}
	}
	mustSucceed(reads)
}
