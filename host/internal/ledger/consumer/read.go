package consumer

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/overload"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A read is a plan that has been sent to a plugin. Only our own plugins write to our arena, so a
// pull's blocks are safe once all of its reads have stopped. A read stops in one of two ways: its
// own final reply (Side.OnDone), or the end of its plugin (Side.PluginEnded). Nothing else may call
// finish, and until then the errand neither ends nor is read again.
type read struct {
	id     uint64
	errand *errand
	conn   *conn

	landed    int           // bytes, as far as the plugin has said
	firstAt   time.Duration // since when it has been the first of its tier: see package overload
	afterIdle bool          // conn.wasIdle was set when it began

	stalled   bool // it was cancelled for that, and its errand has been granted another attempt
	cancelled bool
	grace     core.Timer      // fences the plugin if it does not answer the cancel
	err       *pluginpb.Error // why it failed, which may be known before it has stopped
}

func (c *conn) startRead(e *errand) {
	e.transport = c.carrier.Name
	copies := e.owner.plan(c)
	if e.bytes = copies.Bytes; e.bytes == 0 { // a probe that can only dial, so the next pull is the real test
		c.route.aside = nil
		e.finishRound()
		return
	}
	if !e.moveTo(reading) {
		return
	}
	if len(c.reads) == 0 {
		c.watch.Reset()
		c.pace, c.rate = overload.Pace{}, 0
	}
	c.used += c.cost(e)
	r := &read{id: c.peer.side.clock.NewID(), errand: e, conn: c, afterIdle: c.wasIdle}
	e.read, c.reads[r.id], c.carrier.reads[r.id] = r, r, r
	c.carrier.Send(&pluginpb.Command{Kind: &pluginpb.Command_Read{Read: &pluginpb.Read{Id: r.id, Conn: c.id, Plan: copies.Proto()}}})
}

func (e *errand) finishRound() {
	if e.moveTo(copied) {
		e.owner.onCopied()
	}
}

// land records how many of the read's bytes have landed in all.
func (r *read) land(bytes uint64) {
	if more := int(min(bytes, uint64(r.errand.bytes))) - r.landed; more > 0 {
		r.landed += more
		r.conn.pace.Add(more)
		r.conn.wasIdle = false
	}
}

// cancel asks the plugin to stop the read, and fences the plugin if it does not answer in time.
func (r *read) cancel() {
	if r.cancelled {
		return
	}
	c := r.conn
	r.cancelled = true
	r.grace.Fire = func() {
		c.noteHarm()
		c.carrier.Fence(plugins.Fence{Deliberate: true, Reason: fmt.Sprintf("a cancelled read from %s did not stop within %s", c.peer, plugins.CancelGrace)})
	}
	c.peer.side.clock.Set(&r.grace, plugins.CancelGrace)
	c.carrier.Send(&pluginpb.Command{Kind: &pluginpb.Command_Cancel{Cancel: &pluginpb.Cancel{Id: r.id}}})
}

// OnDone handles a plugin's reply to a read.
func (s *Side) OnDone(p *plugins.Plugin, m *pluginpb.Done) {
	r, err := s.carrier(p).reads[m.GetId()], m.GetError()
	if r == nil || r.err.GetNotStopped() {
		s.io.LateCompletion()
		return
	}
	c := r.conn
	if err.GetNotStopped() {
		r.err = err
		c.noteHarm()
		p.Fence(plugins.Fence{Deliberate: true, Reason: fmt.Sprintf("it could not stop a read from %s", c.peer)})
		return
	}
	if r.err == nil || err == nil { // if we cancelled it for a reason of our own, keep that reason
		r.err = err
	}
	if err == nil {
		c.payloadArrived()
		r.land(uint64(r.errand.bytes))
		if c.routed() { // a read on a connection that has stalled since proves nothing
			c.route.aside, c.route.harms = nil, 0
		}
	} else if !r.cancelled || err.Kind != pluginpb.Error_KIND_CANCELLED {
		c.unroute() // the connection may be broken, so the next read gets a new one
	}

	switch goesOn := r.finish(core.Failure{}); {
	case !goesOn:
		if err == nil {
			s.io.LateCompletion() // it finished as it was being cancelled
		}
	case err != nil:
		r.diagnose()
	default:
		r.errand.finishRound()
	}
}

// finish records that the read has stopped, or with unfenced that it never will. It reports whether the
// errand goes on, which it does unless its owner has failed.
func (r *read) finish(unfenced core.Failure) (goesOn bool) {
	c, e := r.conn, r.errand
	c.peer.side.clock.Stop(&r.grace)
	delete(c.reads, r.id)
	delete(c.carrier.reads, r.id)
	c.hangUpIfUnused()
	c.wasIdle = c.wasIdle || len(c.reads) == 0
	c.used -= c.cost(e)
	if e.read = nil; e.owner.failed() {
		e.owner.onStopped(unfenced)
	}
	c.dequeue()
	return !e.owner.failed()
}

// diagnose decides what follows a failed read, after asking the producer about its plugin. The read starts
// over without using up an attempt if nothing was really broken:
//
//   - the plugin at either end was replaced;
//   - the producer fenced its plugin deliberately, because of some other read;
//   - or the connection was lost while it was idle. Middleboxes cause that, and few backends notice it
//     before their next read.
func (r *read) diagnose() {
	e, c, ours := r.errand, r.conn, r.conn.carrier.Plugin
	if ours.Replaced() || r.stalled {
		e.start()
		return
	}
	if !e.moveTo(diagnosing) {
		return
	}
	lost := r.err.Kind == pluginpb.Error_KIND_PEER_GONE
	lostWhileIdle := lost && r.afterIdle && r.landed == 0
	damaged := r.err.Kind == pluginpb.Error_KIND_CORRUPT // by the network, so the peer's plugin is not to blame
	// If a host reads from itself, the fence for this very read has also ended the source.
	endedItsSource := r.err.NotStopped && !r.cancelled && c.peer.isThisHost()
	c.checkTheirPlugin(!lostWhileIdle && !damaged, func() {
		name, words, ended := ours.Name, safelog.Text(r.err.Message), c.theirPluginEnded() && !endedItsSource
		switch {
		case !e.in(diagnosing): // its owner has failed meanwhile
		case ours.Replaced(), ended && c.peer.transport(name).GetCrashedEpoch() < c.theirEpoch:
			e.start()
		case ended:
			e.retry(ours, core.Failf(core.PeerLost, "the %s plugin of %s died during the read: %s", name, c.peer, words))
		case lostWhileIdle:
			e.start()
		default:
			if !c.carried { // the error may be this read's alone, so errands with no other transport still try
				c.setAside("it connects, and then fails before any payload has come: " + words).forAnyone = true
			}
			e.retry(ours, r.failure())
		}
	})
}

// failure describes the plugin's error, given that the plugins at both ends are alive.
func (r *read) failure() core.Failure {
	name, peer, words := r.conn.carrier.Name, r.conn.peer, safelog.Text(r.err.Message)
	switch r.err.Kind {
	case pluginpb.Error_KIND_PEER_GONE:
		return core.Failf(core.PeerLost, "%s lost its connection to %s: %s", name, peer, words)
	case pluginpb.Error_KIND_CORRUPT:
		return core.Failf(core.Corrupt, "%s failed to read from %s: %s", name, peer, words)
	default:
		return core.Failf(core.TransportError, "%s failed to read from %s: %s", name, peer, words)
	}
}
