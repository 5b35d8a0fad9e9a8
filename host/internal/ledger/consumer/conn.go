package consumer

import (
	"math"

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
	id              uint64
	carrier         *carrier
	peer            *peer
	route           *route
	theirEpoch      uint64
	theirProbeBytes int

	open       bool // its dial has succeeded
	obsolete   bool // the plugin at either end has been replaced, or the peer's has ended
	carried    bool // payload has arrived on it
	stalled    bool
	harmed     bool // see noteHarm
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
		theirProbeBytes: int(min(theirs.ProbeBytes, math.MaxInt32)), reads: map[uint64]*read{}, watch: ours.WatchConnection(),
	}
	c.carrier.conns[c.id], c.route.conn = c, c
	regions := []*pluginpb.Region{{Kind: pluginpb.Region_KIND_HOST, Size: uint64(p.producer.cache.Bytes())}}
	if size := c.probeBytes(); size > 0 {
		regions = append(regions, &pluginpb.Region{Kind: pluginpb.Region_KIND_HOST, Size: uint64(size)})
	}
	ours.Send(&pluginpb.Command{Kind: &pluginpb.Command_Dial{Dial: &pluginpb.Dial{Conn: c.id, Address: theirs.Address, Regions: regions}}})
}

// probeBytes returns how much a probe reads over the connection, which is 0 if a plugin has no region for it.
func (c *conn) probeBytes() int { return min(c.carrier.Info().ProbeBytes, c.theirProbeBytes) }

// OnDialed implements plugins.Consumer.
func (s *Side) OnDialed(p *plugins.Plugin, m *pluginpb.Dialed) {
	switch c, err := s.carrier(p).conns[m.GetConn()], m.GetError(); {
	case c == nil || c.open || !c.routed():
		s.io.LateCompletion()
	case err != nil:
		c.dialFailed(safelog.Text(err.Message), err.Kind == pluginpb.Error_KIND_UNREACHABLE)
	default:
		c.open, c.route.dialCrashes = true, 0
		c.peer.rerouteWaiting()
		c.wasIdle = len(c.reads) == 0
	}
}

// dialFailed sets the route aside, unless the producer's answer to a check shows that we only dialed a
// plugin that had ended. Until that answer the connection stays on its route, so errands keep waiting.
func (c *conn) dialFailed(why string, unreachable bool) {
	c.hangUp()
	ourEpoch := c.carrier.Epoch()
	c.checkTheirPlugin(!unreachable, func() {
		if !c.routed() {
			return
		}
		c.unroute()
		a := c.setAside(why)
		if a.ourEpoch = ourEpoch; unreachable {
			a.probeAt = 0
		}
		c.peer.rerouteWaiting()
		c.peer.dialAhead()
	})
}

// crashedWhileDialing keeps a dial that crashes our plugin from being repeated over and over, and sends
// later errands to the next transport. The first crash may be a coincidence, and is ignored.
func (c *conn) crashedWhileDialing(crash core.Failure) {
	if c.route.dialCrashes++; c.route.dialCrashes > 1 {
		c.setAside("our plugin crashes when it dials this peer").forAnyone = true // the errands' own counts below end their tries
		c.route.harms++                                                           // each crash may fail the plugin's other pulls
	}
	for _, e := range core.Sorted(c.peer.errands) {
		if e.in(waiting) && e.dialing == c {
			if e.dialCrashes++; e.dialCrashes > 1 || e.isProbe() && c.route.aside != nil {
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
