package ledger

import (
	"fmt"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A read is a plan that a plugin has been given. Only our own plugins write to our arena, so the
// blocks are safe exactly when every read has stopped, and a read stops in one of two ways: by its
// own final reply (done), or by the death of its plugin (PluginDown). Nothing else may call
// readStopped, and until then the pull neither ends nor reads that source again.
type read struct {
	id     uint64
	source *source
	conn   *conn

	cancelled bool
	grace     timer           // from the cancel to the fence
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
		c.quiet = 0
	}
	c.load += l.load(p)
	// A plan is several times the size of its block tables, so it is made anew and not kept.
	plan := layout.Plan(s.producer.cache, l.cfg.Cache, s.table, p.table, p.span)
	s.bytes = plan.Bytes
	r := &read{id: l.newID(), source: s, conn: c}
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
	l.set(&r.grace, CancelGrace)
	l.command(p, &pluginpb.Command{Kind: &pluginpb.Command_Cancel{Cancel: &pluginpb.Cancel{Id: r.id}}})
}

// done takes a read's reply.
func (l *Ledger) done(r *read, err *pluginpb.Error) {
	if r == nil || r.err.GetNotStopped() {
		l.world.Late()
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
		c.quiet = 0
	} else if !r.cancelled || err.Kind != pluginpb.Error_KIND_CANCELLED {
		c.detach() // it may be broken, and the next read gets a new one
	}

	switch {
	case !l.readStopped(r):
		if err == nil {
			l.world.Late() // it finished as it was being cancelled
		}
	case err != nil:
		l.suspect(r)
	default:
		r.source.phase = copied
		l.advance(r.source.pull)
	}
}

// readStopped records that r writes no more, and reports whether its pull goes on.
func (l *Ledger) readStopped(r *read) bool {
	l.stop(&r.grace)
	delete(r.conn.reads, r.id)
	delete(r.conn.plugin.reads, r.id)
	l.hangUpIfRetired(r.conn)
	r.source.read = nil
	p := r.source.pull
	r.conn.load -= l.load(p)
	if p.doomed() {
		l.endPull(p)
	}
	l.dequeue(r.conn)
	return !p.doomed()
}

// suspect finds out why a read failed. If the producer fenced its plugin on someone else's
// account, the read was a bystander and is run again at no cost.
func (l *Ledger) suspect(r *read) {
	s, c := r.source, r.conn
	s.phase = suspected
	l.doubt(c, func() {
		name, words := c.plugin.name, safelog.Text(r.err.Message)
		switch {
		case s.phase != suspected:
		case c.outlived() && c.peer.theirs(name).GetCrashedEpoch() < c.theirEpoch:
			l.route(s)
		case c.outlived():
			l.retry(s, c.plugin, failf(PeerLost, "the %s plugin of %s died during the read: %s", name, c.peer, words))
		case r.err.Kind == pluginpb.Error_KIND_PEER_GONE:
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
	l.route(s)
}
