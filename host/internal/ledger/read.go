package ledger

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A read is a plan that has been sent to a plugin. Only our own plugins write to our arena, so a
// pull's blocks are safe once all of its reads have stopped. A read stops in one of two ways: its
// own final reply (onReadDone), or the death of its plugin (PluginDown). Nothing else may call
// finishRead, and until then the pull neither ends nor reads that source again.
type read struct {
	id     uint64
	source *source
	conn   *conn

	landed  int           // bytes, as far as the plugin has said
	firstAt time.Duration // since when it has been the first of its lane

	afterIdle bool // its connection may have been lost before it began

	cancelled bool
	grace     timer           // fences the plugin if it does not answer the cancel
	err       *pluginpb.Error // why it failed, known before it stopped
}

func (l *Ledger) startRead(s *source, c *conn) {
	p := s.pull
	if p.started == 0 {
		p.started = l.now
	}
	s.transport = c.plugin.name
	if p.probe != nil {
		l.detach(s)
		l.endPull(p)
		return
	}
	if len(c.reads) == 0 {
		c.silence, c.pace, c.rate = 0, pace{}, 0
	}
	c.load += l.windowCost(p)
	// A plan is several times the size of its block tables, so a retry rebuilds it.
	plan := layout.Plan(s.from, s.to)
	r := &read{id: l.newID(), source: s, conn: c, afterIdle: c.wasIdle}
	s.phase, s.read, c.reads[r.id], c.plugin.reads[r.id] = reading, r, r, r
	l.command(c.plugin, &pluginpb.Command{Kind: &pluginpb.Command_Read{
		Read: &pluginpb.Read{Id: r.id, Conn: c.id, Plan: plan.Proto()},
	}})
}

func (l *Ledger) cancelRead(r *read) {
	if r.cancelled {
		return
	}
	p := r.conn.plugin
	r.cancelled = true
	r.grace.fire = func() {
		l.fence(p, Fence{Deliberate: true, Reason: fmt.Sprintf("a cancelled read from %s did not stop within %s", r.conn.peer, CancelGrace)})
	}
	l.setTimer(&r.grace, CancelGrace)
	l.command(p, &pluginpb.Command{Kind: &pluginpb.Command_Cancel{Cancel: &pluginpb.Cancel{Id: r.id}}})
}

// onReadDone handles a plugin's reply to a read. r is nil if the read is unknown.
func (l *Ledger) onReadDone(r *read, err *pluginpb.Error) {
	if r == nil || r.err.GetNotStopped() {
		l.io.LateCompletion()
		return
	}
	c := r.conn
	if err.GetNotStopped() {
		r.err = err
		l.fence(c.plugin, Fence{Deliberate: true, Reason: fmt.Sprintf("it could not stop a read from %s", c.peer)})
		return
	}
	if r.err == nil || err == nil {
		r.err = err
	}
	if err == nil {
		c.silence, c.peer.silence = 0, 0
		r.land(uint64(r.source.bytes))
	} else if !r.cancelled || err.Kind != pluginpb.Error_KIND_CANCELLED {
		c.unroute() // it may be broken, and the next read gets a new one
	}

	switch pullGoesOn := l.finishRead(r); {
	case !pullGoesOn:
		if err == nil {
			l.io.LateCompletion() // it finished as it was being cancelled
		}
	case err != nil:
		l.diagnose(r)
	default:
		r.source.phase = copied
		l.advance(r.source.pull)
	}
}

// finishRead records that r writes no more, and reports whether its pull goes on.
func (l *Ledger) finishRead(r *read) bool {
	l.stopTimer(&r.grace)
	delete(r.conn.reads, r.id)
	delete(r.conn.plugin.reads, r.id)
	l.hangUpIfRetired(r.conn)
	r.conn.wasIdle = r.conn.wasIdle || len(r.conn.reads) == 0
	r.source.read = nil
	p := r.source.pull
	r.conn.load -= l.windowCost(p)
	if p.failed() {
		l.endPull(p)
	}
	l.dequeue(r.conn)
	return !p.failed()
}

// diagnose asks the producer why a read failed. If it fenced its plugin deliberately, because of
// some other read, this one is run again without using up an attempt. So it is if either plugin has
// been replaced, or if the connection was lost while it was idle, which middleboxes cause and few
// backends notice before their next read.
func (l *Ledger) diagnose(r *read) {
	s, c := r.source, r.conn
	if c.plugin.retiring != nil {
		l.routeSource(s)
		return
	}
	s.phase = diagnosing
	lost := r.err.Kind == pluginpb.Error_KIND_PEER_GONE
	lostWhileIdle := lost && r.afterIdle && r.landed == 0
	damaged := r.err.Kind == pluginpb.Error_KIND_CORRUPT // by the network, so the peer's plugin is not to blame
	l.checkPeerPlugin(c, !lostWhileIdle && !damaged, func() {
		name, words := c.plugin.name, safelog.Text(r.err.Message)
		switch {
		case s.phase != diagnosing:
		case c.plugin.retiring != nil, c.peerPluginEnded() && c.peer.transport(name).GetCrashedEpoch() < c.theirEpoch:
			l.routeSource(s)
		case c.peerPluginEnded():
			l.retry(s, c.plugin, failf(PeerLost, "the %s plugin of %s died during the read: %s", name, c.peer, words))
		case lostWhileIdle:
			l.routeSource(s)
		case damaged:
			l.retry(s, c.plugin, failf(Corrupt, "%s failed to read from %s: %s", name, c.peer, words))
		case lost:
			l.retry(s, c.plugin, failf(PeerLost, "%s lost its connection to %s: %s", name, c.peer, words))
		default:
			l.retry(s, c.plugin, failf(TransportError, "%s failed to read from %s: %s", name, c.peer, words))
		}
	})
}

// retry runs a source again if it has attempts left, and otherwise fails its pull.
func (l *Ledger) retry(s *source, on *plugin, f failure) {
	if s.failures++; s.failures >= l.cfg.Attempts {
		l.fail(s.pull, f)
		return
	}
	s.failedOn = on
	l.routeSource(s)
}
