package ledger

import (
	"fmt"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// redialStalls is after how many stall times a transport that failed to connect is tried again,
// while pulls go on over the next one.
const redialStalls = 6

// A way is one of our transports to one peer.
type way struct {
	conn    *conn // being dialed, or open for new reads
	refusal *refusal
	crashes int // of our plugin while it was dialing, since a dial last worked
}

// A refusal is a dial that failed although both plugins were alive, or that keeps crashing ours.
// It holds until either plugin restarts.
type refusal struct {
	why        string
	id         uint64        // 0 if every pull may dial again as its last resort
	redialAt   time.Duration // 0 if the plugin says that it will never work
	ourEpoch   uint64        // 0 if it holds for all of ours
	theirEpoch uint64
}

func (r *refusal) outlived(ours *plugin, theirs *peerpb.Transport) bool {
	return r.ourEpoch != 0 && r.ourEpoch != ours.epoch || r.theirEpoch != theirs.GetEpoch()
}

// routing is a source's history with the transports.
type routing struct {
	since       uint64 // when it began to wait, in the series of ids
	failures    int
	failedOn    *plugin
	awaits      *conn // being dialed
	queuedOn    *conn
	dialCrashes int
}

// A conn is a plugin's connection to one epoch of a peer's plugin.
type conn struct {
	id         uint64
	plugin     *plugin
	peer       *peer
	theirEpoch uint64

	open     bool
	orphaned bool // that epoch has ended
	reads    map[uint64]*read
	quiet    time.Duration

	load  int       // how much of its window its reads take
	queue []*source // those that wait for room in its window, and some that no longer do
}

func (c *conn) way() *way { return &c.peer.ways[c.plugin.index] }

// detach keeps new reads off the connection.
func (c *conn) detach() {
	if w := c.way(); w.conn == c {
		w.conn = nil
	}
}

// retire closes a connection, which may be nil, once its reads have stopped.
func (l *Ledger) retire(c *conn) {
	if c != nil {
		c.detach()
		l.hangUpIfRetired(c)
	}
}

func (l *Ledger) hangUpIfRetired(c *conn) {
	if c.way().conn != c && len(c.reads) == 0 {
		l.hangUp(c)
	}
}

func (l *Ledger) hangUp(c *conn) {
	if c.plugin.conns[c.id] == c {
		delete(c.plugin.conns, c.id)
		l.command(c.plugin, &pluginpb.Command{Kind: &pluginpb.Command_Hangup{Hangup: &pluginpb.Hangup{Conn: c.id}}})
	}
}

// theirs returns the peer's plugin of that name, or nil.
func (p *peer) theirs(name string) *peerpb.Transport {
	for _, t := range p.transports.GetList() {
		if t.GetName() == name {
			return t
		}
	}
	return nil
}

// outlived reports whether the plugin at the other end is known to have ended.
func (c *conn) outlived() bool {
	theirs := c.peer.theirs(c.plugin.name)
	return theirs.GetState() != ready || theirs.GetEpoch() != c.theirEpoch
}

// learn takes the state of a peer's plugins, unless it is nil or old.
func (l *Ledger) learn(p *peer, t *peerpb.Transports) {
	if t.GetVersion() <= p.transports.GetVersion() {
		return
	}
	p.transports = t
	for _, ours := range l.plugins {
		for _, c := range inOrder(ours.conns) {
			if c.peer == p && !c.orphaned && c.outlived() {
				c.orphaned = true
				l.retire(c) // its reads go on, since over shared memory they can still succeed
			}
		}
		if c := p.ways[ours.index].conn; c != nil && c.outlived() {
			c.detach() // a failed dial, which needs no explaining now
		}
	}
	l.dispatch(p)
}

// route starts a read for s, or leaves it waiting, or fails it.
func (l *Ledger) route(s *source) {
	s.phase, s.since = waiting, l.newID()
	l.choose(s)
}

// dispatch looks again at the sources that wait for a way to p.
func (l *Ledger) dispatch(p *peer) {
	for _, s := range inOrder(p.sources) {
		if s.phase == waiting {
			l.choose(s)
		}
	}
}

func (l *Ledger) dispatchAll() {
	for _, p := range inOrder(l.peers) {
		l.dispatch(p)
	}
}

// choose gives s to the first transport that is not ruled out. The first round passes over the
// one that s last failed on, and trusts every refusal. If that leaves none, the second round
// counts only the refusals that came while s waited, so that no pull fails for an old one.
func (l *Ledger) choose(s *source) {
	p := s.peer
	s.awaits = nil
	var reasons []string
	for _, lastResort := range []bool{false, true} {
		reasons = reasons[:0]
		for _, ours := range l.plugins {
			w, theirs := &p.ways[ours.index], p.theirs(ours.name)
			if w.refusal != nil && w.refusal.outlived(ours, theirs) {
				w.refusal = nil
			}
			both := ours.state == ready && theirs.GetState() == ready

			var why string
			switch r := w.refusal; {
			case theirs == nil:
				why = "the peer does not have it"
			case ours.state == down:
				why = "our plugin cannot start: " + ours.why
			case theirs.State == down:
				why = "the peer's plugin cannot start"
			case r != nil && (!lastResort || r.id > s.since):
				if why = r.why; both && w.conn == nil && r.redialAt != 0 && l.now >= r.redialAt {
					l.dial(p, ours, theirs)
				}
			case s.failedOn == ours && !lastResort:
				continue
			case !both:
				return
			case w.conn == nil || !w.conn.open:
				if w.conn == nil {
					l.dial(p, ours, theirs)
				}
				s.awaits = w.conn
				return
			default:
				if s.failedOn == nil {
					l.noteChoice(p, ours.name, reasons)
				}
				l.enqueue(s, w.conn)
				return
			}
			reasons = append(reasons, ours.name+": "+why)
		}
	}
	l.fail(s.pull, failf(NoTransport, "no transport connects to %s (%s)", p, strings.Join(reasons, "; ")))
}

func (l *Ledger) noteChoice(p *peer, transport string, reasons []string) {
	if p.using == transport {
		return
	}
	if p.using, p.passedOver = transport, strings.Join(reasons, "; "); len(reasons) > 0 {
		l.world.FellBack(p.address, transport, p.passedOver)
	}
}

func (l *Ledger) dial(p *peer, ours *plugin, theirs *peerpb.Transport) {
	c := &conn{id: l.newID(), plugin: ours, peer: p, theirEpoch: theirs.Epoch, reads: map[uint64]*read{}}
	ours.conns[c.id], c.way().conn = c, c
	l.command(ours, &pluginpb.Command{Kind: &pluginpb.Command_Dial{Dial: &pluginpb.Dial{
		Conn: c.id, Address: theirs.Address,
		Regions: []*pluginpb.Region{{Kind: pluginpb.Region_KIND_HOST, Size: uint64(p.producer.cache.Bytes())}},
	}}})
}

func (l *Ledger) dialed(c *conn, err *pluginpb.Error) {
	switch {
	case c == nil || c.open || c.way().conn != c:
		l.world.Late()
	case err != nil:
		l.dialFailed(c, safelog.Text(err.Message), err.Kind == pluginpb.Error_KIND_UNREACHABLE)
	default:
		c.open, *c.way() = true, way{conn: c}
		l.dispatch(c.peer)
	}
}

// dialFailed holds the failure against the transport only if the address was not merely stale.
// Until the producer has said, the connection stays in its way and keeps pulls waiting.
func (l *Ledger) dialFailed(c *conn, why string, final bool) {
	l.hangUp(c)
	ourEpoch := c.plugin.epoch
	l.doubt(c, func() {
		if w := c.way(); w.conn == c {
			w.conn = nil
			w.refusal = &refusal{why: why, id: l.newID(), ourEpoch: ourEpoch, theirEpoch: c.theirEpoch}
			if !final {
				w.refusal.redialAt = l.now + redialStalls*l.cfg.Stall
			}
			l.dispatch(c.peer)
		}
	})
}

// crashedDialing keeps a dial that crashes the plugin from being repeated until the deadline, and
// sends later pulls to the next transport. The first crash may be chance, and costs nothing.
func (l *Ledger) crashedDialing(c *conn, crash failure) {
	w := c.way()
	if w.crashes++; w.crashes > 1 {
		// Each further try may cost the plugin's other pulls, so they grow rare.
		pause := redialStalls * l.cfg.Stall << min(w.crashes-2, 7)
		w.refusal = &refusal{why: "our plugin crashes when it dials this peer", redialAt: l.now + pause, theirEpoch: c.theirEpoch}
	}
	for _, s := range inOrder(c.peer.sources) {
		if s.phase == waiting && s.awaits == c {
			if s.dialCrashes++; s.dialCrashes > 1 {
				l.retry(s, c.plugin, crash)
			}
		}
	}
}

// watch counts a beat in which the plugin answered against a connection that is expected to move.
func (l *Ledger) watch(c *conn, beat time.Duration) {
	if c.open && len(c.reads) == 0 || c.plugin.conns[c.id] != c {
		return
	}
	c.quiet += beat
	switch {
	case c.orphaned && c.quiet >= min(l.cfg.Stall, CancelGrace):
		// Some backends take a minute to notice that the other end is dead.
		for _, r := range inOrder(c.reads) {
			if r.err == nil {
				r.err = &pluginpb.Error{Kind: pluginpb.Error_KIND_PEER_GONE, Message: "the read made no more progress"}
			}
			l.cancelRead(r)
		}
	case c.quiet < l.cfg.Stall:
	case !c.open:
		l.dialFailed(c, fmt.Sprintf("no connection within %s", l.cfg.Stall), false)
	default:
		f := failf(Stalled, "no byte came from %s over %s for %s", c.peer, c.plugin.name, l.cfg.Stall)
		l.retire(c)
		for _, r := range inOrder(c.reads) {
			l.fail(r.source.pull, f)
		}
		for _, s := range c.queue {
			if s.queuedOn == c {
				l.fail(s.pull, f)
			}
		}
	}
}
