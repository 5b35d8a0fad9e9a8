package consumer

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/liveness"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// This file applies the rule of package liveness to producers, their links and our connections to them.
// It has the only two places in which a pull is declared stalled: peer.beatAndFailIfOverdue and conn.stall.

// watches are a peer's.
type watches struct {
	beats     liveness.Beats
	watch     liveness.Watch // reset when the link connects or brings bytes, and by payload on any connection
	linkWatch liveness.Watch // reset by the link alone
	accepted  bool           // a link to it has connected
	spare     spare
}

func (p *peer) startWatches() {
	p.watch, p.linkWatch = liveness.NewWatch(&p.beats), liveness.NewWatch(&p.beats)
}

// LinkAlive handles a sign of life on a link: it has connected, or bytes have arrived on it.
func (s *Side) LinkAlive(link uint64) {
	switch p := s.links[link]; {
	case p == nil:
	case link == p.spare.link:
		p.spare.watch.Reset() // not the peer's, or one spare after another would keep a frozen peer alive
	default:
		p.watch.Reset()
		p.linkWatch.Reset()
		p.accepted = true
		p.dropSpare()
	}
}

// payloadArrived is a sign of life of both the connection and its peer.
func (c *conn) payloadArrived() {
	c.carried = true
	c.watch.Reset()
	c.peer.watch.Reset()
}

// ForgetSilences gives every peer and connection its whole patience again, for a stall time that has
// just been shortened.
func (s *Side) ForgetSilences() {
	for _, p := range core.Sorted(s.peers) {
		p.watch.Reset()
		p.interval = min(p.interval, s.heartbeat())
		s.clock.Set(&p.heartbeat, p.interval)
	}
	for _, k := range s.carriers {
		for _, c := range k.conns {
			c.watch.Reset()
		}
	}
}

// beatAndFailIfOverdue counts one heartbeat. If neither a message nor payload has come from the peer for the stall
// time, it fails the peer's errands, and removes the peer unless one was exempt.
//
// An errand is exempt if it has had no answer yet and joined less than half a stall time ago. The peer's
// name may just have moved to another machine, which made its ticket and which a spare link will find.
func (p *peer) beatAndFailIfOverdue() (overdue bool) {
	p.beats.Beat(p.interval)
	stall := p.side.cfg.Stall
	if !p.watch.Overdue(stall) {
		return false
	}
	f := core.Failf(core.Stalled, "nothing came from %s for %s: it is frozen or cut off", p, stall)
	if p.producer == nil {
		f = core.Failf(core.PeerLost, "%s did not answer our hello within %s", p, stall)
		if p.accepted {
			f.Cause += ", although it accepts connections: it is frozen, or the path drops large packets, so compare the MTUs along it"
		}
	}
	var longestWait time.Duration
	p.failErrands(f, func(e *errand) bool {
		waited := p.side.clock.Now() - e.joinedAt
		exempt := e.in(contacting) && waited < stall/2
		if exempt {
			longestWait = max(longestWait, waited)
		}
		return !exempt
	})
	if p.watch.ForgiveAllBut(longestWait); len(p.errands) == 0 {
		p.remove()
	}
	return true
}

// CheckConnections acts on each of p's connections that owes a sign of life and is overdue. That is the
// timeout of both dials and reads.
func (s *Side) CheckConnections(p *plugins.Plugin) {
	for _, c := range core.Sorted(s.carrier(p).conns) {
		if owes := !c.open || len(c.reads) > 0; owes && !c.hungUp() && c.watch.Overdue(c.patience()) {
			c.onOverdue()
		}
	}
}

func (c *conn) patience() time.Duration {
	switch s := c.peer.side; {
	case c.obsolete: // some backends would take a minute to notice that the other end is dead
		return s.plugins.ShortPatience()
	case !c.open: // a dial also takes a few round trips, as the hello did
		return s.cfg.Stall + 2*c.peer.helloTime
	default:
		return s.cfg.Stall
	}
}

func (c *conn) onOverdue() {
	switch {
	case c.obsolete: // when each read has stopped, read.diagnose decides whether it starts over
		for _, r := range core.Sorted(c.reads) {
			if r.err == nil {
				r.err = &pluginpb.Error{Kind: pluginpb.Error_KIND_PEER_GONE, Message: "the read made no more progress"}
			}
			r.cancel()
		}
	case !c.open:
		why := fmt.Sprintf("no connection within %s", c.watch.Silence())
		if theirs := c.peer.transport(c.carrier.Name).GetDetail(); theirs != "" {
			why += fmt.Sprintf(", so a firewall may block the peer's plugin, which says %.200q", theirs)
		}
		c.dialFailed(why, false)
	case c.peer.linkCrowdedOut():
		// The peer may have told us that this connection's plugin was replaced, in a message that is stuck
		// behind the payload of another connection. Wait for the link to clear.
		c.watch.ForgiveAllBut(c.peer.side.cfg.Stall / 2)
	default:
		c.stall()
	}
}

// stall sets the route aside, and costs an attempt of every errand that is being read on the connection or
// queues for it. They all go together, so that one frozen peer costs one fence at most.
func (c *conn) stall() {
	if c.stalled { // its reads have been cancelled, and will stop or be fenced
		return
	}
	s, ours := c.peer.side, c.carrier.Plugin
	hint := ""
	if !c.carried {
		hint = ", although it connects: the path may be dropping large packets, so compare the MTUs along it"
	}
	f := core.Failf(core.Stalled, "no byte came from %s over %s for %s%s", c.peer, ours.Name, s.cfg.Stall, hint)
	c.stalled = true
	c.close()
	if c.setAside(fmt.Sprintf("no byte came for %s%s", s.cfg.Stall, hint)); c.probeBytes() == 0 {
		c.noteHarm() // its next test will be a pull again
	}
	if !c.peer.removed() && !c.complained {
		c.checkTheirPlugin(true, func() {})
	}
	for _, r := range core.Sorted(c.reads) {
		if !r.errand.owner.failed() && r.errand.spendAttempt(ours, f) {
			r.stalled = true
			r.cancel()
		}
	}
	for _, e := range c.queue {
		if e.queuedOn == c {
			e.queuedOn = nil
			e.retry(ours, f)
		}
	}
}

// linkPatience is the silence after which a link has left at least one of our heartbeats unanswered.
func (s *Side) linkPatience() time.Duration { return 2 * s.heartbeat() }

// linkCrowdedOut reports whether the peer's payload keeps arriving while its link is overdue. On a slow
// network, payload can leave no room for messages.
func (p *peer) linkCrowdedOut() bool {
	patience := p.side.linkPatience()
	return p.linkWatch.Overdue(patience) && !p.watch.Overdue(patience)
}

// helloTimedOut is asked about a link that has ended before its welcome, which usually means a refusal.
// It reports whether the producer more likely timed the link out. Either this host stood still, or its watch
// would have ended the link sooner. Or payload left no room for our hello: payload is still arriving, and the
// link lasted far longer than a refusal takes.
func (p *peer) helloTimedOut() bool {
	lasted, stall := p.side.clock.Now()-p.connectedAt, p.side.cfg.Stall
	if p.accepted && lasted > stall {
		return true
	}
	for _, k := range p.side.carriers {
		for _, c := range k.conns {
			if c.peer == p && len(c.reads) > 0 && c.rate > 0 {
				return lasted >= stall/2
			}
		}
	}
	return false
}
