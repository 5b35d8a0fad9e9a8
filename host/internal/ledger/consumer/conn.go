package consumer

import (
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/liveness"
	"github.com/kvhaul/kvhaul/host/internal/ledger/overload"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A conn is a plugin's connection to one epoch of a peer's plugin. It takes new reads while it is its
// route's conn, and is hung up once it is not and its last read has stopped.
type conn struct {
	id         uint64
	carrier    *carrier
	peer       *peer
	route      *route
	theirEpoch uint64

	open       bool // its dial has succeeded
	obsolete   bool // the plugin at either end has been replaced, or the peer's has ended
	complained bool // we have told the peer that its plugin may be at fault
	// wasIdle is true if the connection has been idle and no byte has arrived since, so a middlebox may
	// have dropped it.
	wasIdle bool

	reads map[uint64]*read
	watch liveness.Watch
	pace  overload.Pace
	rate  float64 // in bytes a second, as last sampled

	window
}

func (p *peer) dial(ours *plugins.Plugin, theirs *peerpb.Transport) {
	c := &conn{
		id: p.side.clock.NewID(), carrier: p.side.carrier(ours), peer: p, route: p.route(ours), theirEpoch: theirs.Epoch,
		reads: map[uint64]*read{}, watch: ours.WatchConnection(),
	}
	c.carrier.conns[c.id], c.route.conn = c, c
	ours.Send(&pluginpb.Command{Kind: &pluginpb.Command_Dial{Dial: &pluginpb.Dial{
		Conn: c.id, Address: theirs.Address,
		Regions: []*pluginpb.Region{{Kind: pluginpb.Region_KIND_HOST, Size: uint64(p.producer.cache.Bytes())}},
	}}})
}

// OnDialed implements plugins.Consumer.
func (s *Side) OnDialed(p *plugins.Plugin, m *pluginpb.Dialed) {
	switch c, err := s.carrier(p).conns[m.GetConn()], m.GetError(); {
	case c == nil || c.open || !c.routed():
		s.io.LateCompletion()
	case err != nil:
		c.dialFailed(safelog.Text(err.Message), err.Kind == pluginpb.Error_KIND_UNREACHABLE)
	default:
		c.open, *c.route = true, route{conn: c}
		c.peer.rerouteWaiting()
		c.wasIdle = len(c.reads) == 0
	}
}

// dialFailed records a dialFailure, unless the producer's answer to a check shows that we only dialed a
// plugin that had ended. Until that answer the connection stays on its route, so errands keep waiting.
func (c *conn) dialFailed(why string, unreachable bool) {
	c.hangUp()
	s, ourEpoch := c.peer.side, c.carrier.Epoch()
	c.checkTheirPlugin(!unreachable, func() {
		if !c.routed() {
			return
		}
		c.unroute()
		c.route.dialFailure = &dialFailure{why: why, id: s.clock.NewID(), ourEpoch: ourEpoch, theirEpoch: c.theirEpoch}
		if !unreachable {
			c.route.dialFailure.redialAt = s.clock.Now() + redialStalls*s.cfg.Stall
		}
		c.peer.rerouteWaiting()
	})
}

// crashedWhileDialing keeps a dial that crashes our plugin from being repeated over and over, and sends
// later errands to the next transport. The first crash may be a coincidence, and is ignored.
func (c *conn) crashedWhileDialing(crash core.Failure) {
	rt, s := c.route, c.peer.side
	if rt.crashes++; rt.crashes > 1 {
		// Back off exponentially, since each crash may fail the plugin's other pulls.
		pause := redialStalls * s.cfg.Stall << min(rt.crashes-2, 7)
		rt.dialFailure = &dialFailure{why: "our plugin crashes when it dials this peer", redialAt: s.clock.Now() + pause, theirEpoch: c.theirEpoch}
	}
	for _, e := range core.Sorted(c.peer.errands) {
		if e.in(waiting) && e.dialing == c {
			if e.dialCrashes++; e.dialCrashes > 1 {
				e.retry(c.carrier.Plugin, crash)
			}
		}
	}
}

// routed reports whether new errands to the peer would be given this connection.
func (c *conn) routed() bool { return c.route.conn == c }

// unroute keeps new errands off the connection.
func (c *conn) unroute() {
	if c.routed() {
		c.route.conn = nil
	}
}

// close keeps new errands off the connection, and hangs it up once its reads have stopped.
func (c *conn) close() {
	c.unroute()
	c.hangUpIfUnused()
}

func (c *conn) hangUpIfUnused() {
	if !c.routed() && len(c.reads) == 0 {
		c.hangUp()
	}
}

func (c *conn) hungUp() bool { return c.carrier.conns[c.id] != c }

func (c *conn) hangUp() {
	if !c.hungUp() {
		delete(c.carrier.conns, c.id)
		c.carrier.Send(&pluginpb.Command{Kind: &pluginpb.Command_Hangup{Hangup: &pluginpb.Hangup{Conn: c.id}}})
	}
}
