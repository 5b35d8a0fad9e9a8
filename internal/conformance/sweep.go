package conformance

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

const ownWay = "the suite cannot come between the plugins, since their bytes do not go over TCP or UDP from AdvertiseHost to BindHost"

// startOnNetwork starts a reader and a source of the given size, with a network between them.
func (r *rig) startOnNetwork(size int) (reader, source *node) {
	r.network = newNetwork()
	r.cleanups = append(r.cleanups, r.network.close)
	nodes := r.start(r.sink("the reader", size), r.source("the source", size))
	for _, n := range nodes {
		n.relay()
	}
	return nodes[0], nodes[1]
}

// relay makes n's ports reachable at its AdvertiseHost.
func (n *node) relay() {
	for _, to := range n.bound() {
		n.rig.must(n.rig.network.open(&relay{from: n.advertised(to), to: to}))
	}
}

func (n *node) advertised(bound port) port {
	return port{netip.AddrPortFrom(netip.MustParseAddr(n.advertise), bound.Port()), bound.udp}
}

// networkPair is pair through a network, and skips the check if the bytes go around that.
func (r *rig) networkPair(size int) *conn {
	reader, source := r.startOnNetwork(size)
	if len(source.bound()) == 0 {
		r.skipf(ownWay)
	}
	c := reader.dial(source)
	if carried := r.network.measure(c.mustRead); carried[up]+carried[down] < 128*kib {
		r.skipf(ownWay)
	}
	return c
}

// overDatagrams reports whether n has only UDP ports.
func (n *node) overDatagrams() bool {
	bound := n.bound()
	return len(bound) > 0 && bound[0].udp
}

// A point is a place in the bytes of a dial or a read.
type point struct {
	plan      plan.Plan // empty for a dial
	direction direction
	after     int
}

func (p point) String() string {
	what := "a dial"
	if p.plan.Bytes > 0 {
		what = fmt.Sprintf("a %d-byte read", p.plan.Bytes)
	}
	return fmt.Sprintf("after %d bytes %s in %s", p.after, p.direction, what)
}

// points returns places at which c's transport can be interrupted, in groups that are alike: each
// byte of a dial and of a tiny read, and those of a large read at which a frame is likely to end.
func (r *rig) points(c *conn) (groups [][]point) {
	const most, header = 160, 34
	tiny := list(segment{100, 0, 7}, segment{0, 16, 8}, segment{50, 32, 9})
	large := list(segment{0, 0, 100_000}, segment{200_000, 110_000, 300_000})
	var fresh *conn
	dial := r.network.measure(func() { fresh = c.reader.dial(c.source) })
	read := r.network.measure(func() { fresh.copy(tiny) })
	fresh.hangUp()

	add := func(p plan.Plan, d direction, places []int) {
		var group []point
		for _, i := range r.rand.Perm(len(places)) {
			group = append(group, point{p, d, places[i]})
		}
		if len(group) > 0 {
			groups = append(groups, group)
		}
	}
	within := func(size int) []int { return r.rand.Perm(min(size, most)) }
	if c.source.overDatagrams() { // a cut takes a whole datagram, and a timeout to mend
		within = func(size int) []int { return []int{0, size / 4, size / 2, size * 3 / 4, size - 1} }
	}
	for _, d := range []direction{down, up} {
		add(tiny, d, within(read[d]))
		add(plan.Plan{}, d, within(dial[d]))
	}
	var ends []int
	for _, frame := range []int{16 * kib, 32 * kib, 64 * kib, 100_000, 128 * kib, 256 * kib, large.Bytes - header} {
		for extra := range header {
			ends = append(ends, frame+extra)
		}
	}
	add(large, down, ends)
	return groups
}

// sweep calls try for the points, taking from each group in turn.
func (r *rig) sweep(c *conn, times int, try func(p point, pass int)) {
	var points []point
	groups := r.points(c)
	for i, more := 0, true; more; i++ {
		more = false
		for _, group := range groups {
			if i < len(group) {
				points, more = append(points, group[i]), true
			}
		}
	}
	r.repeatExactly(times*len(points), func(i int) {
		p := points[i/times%len(points)]
		r.during = p.String()
		try(p, i%times)
	})
	r.during = ""
}

// runInto makes a connection like c, and returns when the network has acted at p or will not come
// there. The read is nil if p is in the dial.
func (r *rig) runInto(c *conn, p point, act func(link)) (fresh *conn, d *read) {
	var t *trap
	var pending *reply
	if p.plan.Bytes == 0 {
		t = r.network.arm(p.direction, p.after, act)
		fresh = c.reader.startDial(c.source, c.source.plugin.Address)
		pending = fresh.reply
	} else {
		fresh = c.reader.dial(c.source)
		t = r.network.arm(p.direction, p.after, act)
		d = fresh.start(p.plan)
		pending = d.reply
	}
	select {
	case <-t.sprung:
	case <-pending.done:
	case <-r.ctx.Done():
	case <-time.After(r.Timeout):
		r.failf("waited %s in vain for %s to send its bytes", r.Timeout, c.source)
	}
	r.disarm(t)
	return fresh, d
}

// disarm removes whatever trap is set, and reports whether t has acted.
func (r *rig) disarm(t *trap) bool {
	r.eventually(r.Timeout, func() (err error) {
		r.network.change(func() { // one that is acting may set another
			if r.network.trap = nil; r.network.acting.Load() > 0 {
				err = errors.New("the network is still cutting a connection")
			}
		})
		return err
	})
	return closed(t.sprung)
}

// cutAt cuts a new connection like c at p, sees that it fails safely, and closes it. It reports
// whether the reader had to be fenced.
func (r *rig) cutAt(c *conn, p point, cut func(link)) (fenced bool) {
	fresh, d := r.runInto(c, p, cut)
	defer fresh.hangUp()
	if d == nil {
		r.await(fresh.done, "the answer to "+fresh.String()+", whose connection was cut")
		if fresh.err != nil {
			r.expectNotUnreachable(fresh, "whose connection was cut")
			return false
		}
	} else if r.settle(d) {
		return true
	}
	return r.settle(fresh.start(list(segment{4 * kib, 512 * kib, 100})))
}
