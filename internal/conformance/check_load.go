package conformance

import "fmt"

var loadChecks = []Check{
	{Name: "many-reads", run: checkManyReads,
		Rule: "256 reads at once on one connection each get their own bytes."},
	{Name: "many-peers", run: checkManyPeers,
		Rule: "A plugin reads from four peers at once, and four read from it at once."},
	{Name: "both-directions", run: checkBothDirections,
		Rule: "Two plugins dial and read from each other at the same time."},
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
