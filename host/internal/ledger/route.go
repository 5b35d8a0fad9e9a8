package ledger

import (
	"fmt"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// redialStalls is how many stall times pass before a transport that failed to connect is dialed
// again. Meanwhile pulls use the next transport.
const redialStalls = 6

// localTransport is not meant to reach other machines, so it is no fault when it cannot.
const localTransport = "shm"

// A route is the state of one of our transports towards one peer.
type route struct {
	conn        *conn // being dialed, or open for new reads
	dialFailure *dialFailure
	crashes     int // of our plugin while it was dialing, since a dial last worked
}

// A dialFailure records a dial that failed although both plugins were alive, or that keeps crashing
// ours. It applies only to the epochs below.
type dialFailure struct {
	why        string
	seq        uint64        // from newID. A pull that began to wait later may redial as a last resort; with 0, any may
	redialAt   time.Duration // 0 if the plugin says that it will never work
	ourEpoch   uint64        // 0 if it outlasts restarts of our plugin
	theirEpoch uint64
}

func (f *dialFailure) expired(ours *plugin, theirs *peerpb.Transport) bool {
	return f.ourEpoch != 0 && f.ourEpoch != ours.epoch || f.theirEpoch != theirs.GetEpoch()
}

// routing is the state that chooseRoute keeps for one source.
type routing struct {
	waitingSeq  uint64 // from newID, to compare with dialFailure.seq
	failures    int
	failedOn    *plugin
	dialing     *conn // the connection that it waits for
	queuedOn    *conn
	dialCrashes int
}

// A conn is a plugin's connection to one epoch of a peer's plugin.
type conn struct {
	id         uint64
	plugin     *plugin
	peer       *peer
	route      *route
	theirEpoch uint64

	open       bool
	orphaned   bool // the peer's plugin of theirEpoch has ended
	complained bool // of that plugin, to its host
	wasIdle    bool // and no byte has shown since that it still works
	reads      map[uint64]*read
	silence    time.Duration // without progress, counted in the plugin's heartbeats
	pace       pace
	rate       float64 // as last sampled

	load  int       // how much of its window its reads take
	queue []*source // waiting for room in the window; stale unless their queuedOn is this conn
}

func (p *peer) route(ours *plugin) *route {
	if p.routes[ours.slot] == nil {
		p.routes[ours.slot] = &route{}
	}
	return p.routes[ours.slot]
}

// unroute keeps new reads off the connection.
func (c *conn) unroute() {
	if rt := c.route; rt.conn == c {
		rt.conn = nil
	}
}

// retire closes a connection, which may be nil, once its reads have stopped.
func (l *Ledger) retire(c *conn) {
	if c != nil {
		c.unroute()
		l.hangUpIfRetired(c)
	}
}

func (l *Ledger) hangUpIfRetired(c *conn) {
	if c.route.conn != c && len(c.reads) == 0 {
		l.hangUp(c)
	}
}

func (l *Ledger) hangUp(c *conn) {
	if c.plugin.conns[c.id] == c {
		delete(c.plugin.conns, c.id)
		l.command(c.plugin, &pluginpb.Command{Kind: &pluginpb.Command_Hangup{Hangup: &pluginpb.Hangup{Conn: c.id}}})
	}
}

// transport returns the state of the peer's plugin of that name, or nil.
func (p *peer) transport(name string) *peerpb.Transport {
	for _, t := range p.transports.GetList() {
		if t.GetName() == name {
			return t
		}
	}
	return nil
}

// peerPluginEnded reports whether the plugin at the other end is known to have ended.
func (c *conn) peerPluginEnded() bool {
	theirs := c.peer.transport(c.plugin.name)
	return theirs.GetState() != ready || theirs.GetEpoch() != c.theirEpoch
}

// updateTransports records the state of a peer's plugins, unless t is nil or out of date.
func (l *Ledger) updateTransports(p *peer, t *peerpb.Transports) {
	if t.GetVersion() <= p.transports.GetVersion() {
		return
	}
	p.transports = t
	for _, ours := range l.plugins {
		for _, c := range sortedByKey(ours.conns) {
			if c.peer == p && !c.orphaned && c.peerPluginEnded() {
				c.orphaned = true
				l.retire(c) // its reads go on, since over shared memory they can still succeed
			}
		}
		if c := p.route(ours).conn; c != nil && c.peerPluginEnded() {
			c.unroute() // a failed dial that awaits its health check: the address was stale
		}
	}
	l.rerouteWaiting(p)
}

// routeSource begins an attempt to read s: it starts the read, leaves s waiting, or fails the pull.
func (l *Ledger) routeSource(s *source) {
	s.phase, s.waitingSeq = waiting, l.newID()
	l.chooseRoute(s)
}

// rerouteWaiting runs chooseRoute again for each of p's waiting sources.
func (l *Ledger) rerouteWaiting(p *peer) {
	for _, s := range sortedByKey(p.sources) {
		if s.phase == waiting {
			l.chooseRoute(s)
		}
	}
}

func (l *Ledger) rerouteAll() {
	for _, p := range sortedByKey(l.peers) {
		l.rerouteWaiting(p)
	}
}

// chooseRoute gives s to the first usable transport, in order of preference. The first pass skips
// the one that s last failed on, and any with a dial failure. If that leaves none, the second pass
// skips only those whose dial failed while s was waiting, so that an old failure never fails a pull.
func (l *Ledger) chooseRoute(s *source) {
	p := s.peer
	s.dialing = nil
	var reasons, bypassed []string
	for _, lastResort := range []bool{false, true} {
		reasons, bypassed = reasons[:0], bypassed[:0]
		for _, ours := range l.plugins {
			rt, theirs := p.route(ours), p.transport(ours.name)
			if rt.dialFailure != nil && rt.dialFailure.expired(ours, theirs) {
				rt.dialFailure = nil
			}
			bothReady := ours.state == ready && theirs.GetState() == ready

			var why string
			switch f := rt.dialFailure; {
			case theirs == nil:
				why = "the peer does not have it"
			case ours.state == down:
				why = "our plugin cannot start: " + ours.why
			case theirs.State == down:
				why = "the peer's plugin cannot start"
			case f != nil && (!lastResort || f.seq > s.waitingSeq):
				if why = f.why; bothReady && rt.conn == nil && f.redialAt != 0 && l.now >= f.redialAt {
					l.dial(p, ours, theirs)
				}
			case s.failedOn == ours && !lastResort:
				continue
			case !bothReady:
				return
			case rt.conn == nil || !rt.conn.open:
				if rt.conn == nil {
					l.dial(p, ours, theirs)
				}
				s.dialing = rt.conn
				return
			default:
				if s.failedOn == nil {
					l.recordTransport(p, ours.name, reasons, bypassed)
				}
				l.enqueue(s, rt.conn)
				return
			}
			reasons = append(reasons, ours.name+": "+why)
			if f := rt.dialFailure; theirs != nil && (ours.name != localTransport || f == nil || f.redialAt != 0) {
				bypassed = append(bypassed, ours.name)
			}
		}
	}
	l.fail(s.pull, failf(NoTransport, "no transport connects to %s (%s)", p, strings.Join(reasons, "; ")))
}

// recordTransport takes the reasons why each preferred transport was passed over, and the names of
// those among them that ought to work.
func (l *Ledger) recordTransport(p *peer, transport string, reasons, bypassed []string) {
	for _, name := range bypassed {
		l.io.Bypassed(name)
	}
	changed := p.lastTransport != transport
	if p.lastTransport, p.fallbackReason = transport, strings.Join(reasons, "; "); changed && len(reasons) > 0 {
		l.io.FellBack(p.address, transport, p.fallbackReason, len(bypassed) == 0)
	}
}

func (l *Ledger) dial(p *peer, ours *plugin, theirs *peerpb.Transport) {
	c := &conn{id: l.newID(), plugin: ours, peer: p, route: p.route(ours), theirEpoch: theirs.Epoch, reads: map[uint64]*read{}}
	ours.conns[c.id], c.route.conn = c, c
	l.command(ours, &pluginpb.Command{Kind: &pluginpb.Command_Dial{Dial: &pluginpb.Dial{
		Conn: c.id, Address: theirs.Address,
		Regions: []*pluginpb.Region{{Kind: pluginpb.Region_KIND_HOST, Size: uint64(p.producer.cache.Bytes())}},
	}}})
}

func (l *Ledger) onDialed(c *conn, err *pluginpb.Error) {
	switch {
	case c == nil || c.open || c.route.conn != c:
		l.io.LateCompletion()
	case err != nil:
		l.dialFailed(c, safelog.Text(err.Message), err.Kind == pluginpb.Error_KIND_UNREACHABLE)
	default:
		c.open, *c.route = true, route{conn: c}
		l.rerouteWaiting(c.peer)
		c.wasIdle = len(c.reads) == 0
	}
}

// dialFailed records a dialFailure, unless the producer's health check shows that the address was
// only stale. Until that answer the connection stays on its route, so pulls keep waiting.
func (l *Ledger) dialFailed(c *conn, why string, unreachable bool) {
	l.hangUp(c)
	ourEpoch := c.plugin.epoch
	l.checkPeerPlugin(c, !unreachable, func() {
		if rt := c.route; rt.conn == c {
			rt.conn = nil
			rt.dialFailure = &dialFailure{why: why, seq: l.newID(), ourEpoch: ourEpoch, theirEpoch: c.theirEpoch}
			if !unreachable {
				rt.dialFailure.redialAt = l.now + redialStalls*l.cfg.Stall
			}
			l.rerouteWaiting(c.peer)
		}
	})
}

// crashedWhileDialing stops a dial that crashes the plugin from being repeated until the deadline,
// and sends later pulls to the next transport. The first crash may be a coincidence, and is ignored.
func (l *Ledger) crashedWhileDialing(c *conn, crash failure) {
	rt := c.route
	if rt.crashes++; rt.crashes > 1 {
		// Back off exponentially, since each crash may fail the plugin's other pulls.
		pause := redialStalls * l.cfg.Stall << min(rt.crashes-2, 7)
		rt.dialFailure = &dialFailure{why: "our plugin crashes when it dials this peer", redialAt: l.now + pause, theirEpoch: c.theirEpoch}
	}
	for _, s := range sortedByKey(c.peer.sources) {
		if s.phase == waiting && s.dialing == c {
			if s.dialCrashes++; s.dialCrashes > 1 {
				l.retry(s, c.plugin, crash)
			}
		}
	}
}

// checkProgress adds one heartbeat interval to the silence of a connection that is dialing or
// reading, and acts if it has made no progress for too long. It is the timeout of dials and of reads.
func (l *Ledger) checkProgress(c *conn, interval time.Duration) {
	if c.open && len(c.reads) == 0 || c.plugin.conns[c.id] != c {
		return
	}
	c.silence += interval
	switch {
	case (c.orphaned || c.plugin.retiring != nil) && c.silence >= l.patience(true):
		// Some backends take a minute to notice that the other end is dead.
		for _, r := range sortedByKey(c.reads) {
			if r.err == nil {
				r.err = &pluginpb.Error{Kind: pluginpb.Error_KIND_PEER_GONE, Message: "the read made no more progress"}
			}
			l.cancelRead(r)
		}
	case c.silence < l.cfg.Stall:
	case !c.open && c.silence < l.cfg.Stall+2*c.peer.helloTime: // a dial takes round trips, as the hello did
	case !c.open: // the dial has timed out
		l.dialFailed(c, fmt.Sprintf("no connection within %s", c.silence), false)
	case l.linkCrowdedOut(c.peer): // by another connection, and with it any news that this one's plugin was replaced
		c.silence = l.cfg.Stall / 2
	default:
		f := failf(Stalled, "no byte came from %s over %s for %s", c.peer, c.plugin.name, l.cfg.Stall)
		l.retire(c)
		if l.peers[c.peer.address] == c.peer && !c.complained {
			l.checkPeerPlugin(c, true, func() {})
		}
		for _, r := range sortedByKey(c.reads) {
			l.fail(r.source.pull, f)
		}
		for _, s := range c.queue {
			if s.queuedOn == c {
				l.fail(s.pull, f)
			}
		}
	}
}
