package consumer

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A peer is our state for the producer at one address. It is created by the first errand to that address.
// It is removed when it fails, when its link breaks and nothing depends on it, or to make room for others.
type peer struct {
	side        *Side
	address     string
	errands     map[uint64]*errand // those that depend on it, by id
	askedProbes int                // how many of those the producer has asked for
	temporary   bool               // it is this very host, and is removed once it is idle
	lastUsed    uint64             // the id of the newest

	link            uint64            // 0 between two attempts
	welcomed        bool              // the producer has answered the hello on this link
	reconnected     bool              // the link has been reopened since the last heartbeat
	pendingAbandons []*peerpb.Request // to be sent once the link is welcomed
	connectedAt     time.Duration
	helloTime       time.Duration // from connectedAt to the welcome

	// What we have learned from the producer.
	producer     *producerInfo // nil before the first welcome
	transports   *peerpb.Transports
	routes       map[plugins.ID]*route
	healthChecks map[uint64]healthCheck

	lastTransport, fallbackReason string // for Side.Peers

	heartbeat  core.Timer
	interval   time.Duration // between heartbeats
	sinceRenew time.Duration
	watches
}

// A producerInfo describes one incarnation of a peer, from its Welcome.
type producerInfo struct {
	name, incarnation string
	cache             *layout.Geometry
	overlaps          []layout.Overlap // what we read from it
	lease             time.Duration
	checksum          bool // it wants one with every confirm
}

func (p *peer) String() string {
	if p.producer == nil || p.producer.name == "" {
		return "the peer at " + p.address
	}
	return fmt.Sprintf("%s (%s)", p.producer.name, p.address)
}

func (p *peer) isThisHost() bool {
	return p.producer != nil && p.producer.incarnation == p.side.cfg.Incarnation
}

func (s *Side) newPeer(address string) *peer {
	p := &peer{
		side: s, address: address, errands: map[uint64]*errand{}, healthChecks: map[uint64]healthCheck{},
		routes: map[plugins.ID]*route{}, interval: s.heartbeat(),
	}
	p.startWatches()
	p.heartbeat.Fire = p.onHeartbeat
	s.peers[address] = p
	s.clock.Set(&p.heartbeat, p.interval)
	p.connect()
	return p
}

func (p *peer) send(m *peerpb.Request) { p.side.io.Send(p.link, m) }

func (p *peer) connect() {
	p.link, p.connectedAt = p.openLink(), p.side.clock.Now()
	p.linkWatch.Reset()
}

func (p *peer) openLink() (link uint64) {
	link = p.side.clock.NewID()
	p.side.links[link] = p
	p.side.io.Connect(link, p.address)
	p.side.sendHello(link)
	return link
}

// closeLink closes a link, which may be 0.
func (s *Side) closeLink(link uint64) {
	if link != 0 {
		delete(s.links, link)
		s.io.Disconnect(link)
	}
}

func (s *Side) sendHello(link uint64) {
	s.io.Send(link, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: s.cfg.Hello()}})
}

func (p *peer) disconnect() {
	p.side.closeLink(p.link)
	p.dropSpare()
	p.link, p.welcomed = 0, false
}

// Relink replaces the link to every producer. Whatever was unanswered is sent again on the new one.
func (s *Side) Relink() {
	for _, p := range core.Sorted(s.peers) {
		p.disconnect()
		p.connect()
	}
}

// reset discards everything learned from the producer, and closes the connections to it.
func (p *peer) reset() {
	for _, rt := range core.Sorted(p.routes) {
		if rt.conn != nil {
			rt.conn.close()
		}
	}
	clear(p.routes)
	clear(p.healthChecks)
	p.producer, p.transports, p.lastTransport, p.fallbackReason = nil, nil, "", ""
}

func (p *peer) remove() {
	p.reset()
	p.disconnect()
	p.side.clock.Stop(&p.heartbeat)
	delete(p.side.peers, p.address)
}

func (p *peer) removed() bool { return p.side.peers[p.address] != p }

// failErrands fails those of the peer's errands for which affected is true, oldest first.
func (p *peer) failErrands(f core.Failure, affected func(*errand) bool) {
	for _, e := range core.Sorted(p.errands) {
		if affected(e) {
			e.owner.fail(f)
		}
	}
}

// LinkDown handles a link that ended or could not be opened. The code is PeerLost or Unauthorized.
func (s *Side) LinkDown(link uint64, code, cause string) {
	p := s.links[link]
	if p == nil {
		return
	}
	if link == p.spare.link {
		p.dropSpare()
		return
	}
	refused := !p.welcomed && !p.helloTimedOut()
	p.disconnect()
	if refused {
		p.onRefused(link, code, cause)
	}
	switch {
	case p.idle():
		p.remove()
	case refused:
		p.watch.Reset()
		p.connect()
	case !p.reconnected: // at most once per heartbeat, so that a link that keeps breaking cannot spin
		p.reconnected = true
		p.connect()
	}
}

// onRefused handles a link that ended before its welcome. It fails only the errands that are older than
// that link, which their ids tell. A newer ticket may be from a host that has started since, so its claim,
// or its abandon, gets another attempt.
func (p *peer) onRefused(link uint64, code, cause string) {
	f := core.Failf(code, "%s cannot be reached: %s", p, safelog.Text(cause))
	if p.transports.GetClosing() && code == core.PeerLost {
		f = core.Failf(code, "%s has been shut down", p)
	}
	p.failErrands(f, func(e *errand) bool { return e.id < link })
	p.reset()
	p.pendingAbandons = slices.DeleteFunc(p.pendingAbandons, func(m *peerpb.Request) bool {
		return m.GetAbandon().GetClaim().GetRef().GetClaim() < link
	})
}

// LinkReply handles a producer's message.
func (s *Side) LinkReply(link uint64, reply *peerpb.Reply) {
	p := s.links[link]
	if p == nil || (!p.welcomed || link == p.spare.link) && reply.GetWelcome() == nil {
		return
	}
	if link == p.spare.link {
		p.switchToSpare()
	}
	s.LinkAlive(link)
	switch m := reply.Kind.(type) {
	case *peerpb.Reply_Welcome:
		p.onWelcome(m.Welcome)
	case *peerpb.Reply_Claimed:
		p.onClaimed(m.Claimed)
	case *peerpb.Reply_Renewed:
		p.onRenewed(m.Renewed)
	case *peerpb.Reply_Confirmed:
		p.onConfirmed(m.Confirmed)
	case *peerpb.Reply_Checked:
		p.onChecked(m.Checked)
	case *peerpb.Reply_Transports:
		p.updateTransports(m.Transports)
	case *peerpb.Reply_Probe:
		p.onProbe(m.Probe)
	}
}

func (p *peer) onWelcome(m *peerpb.Welcome) {
	if p.welcomed {
		return
	}
	s, hello := p.side, m.GetHello()
	p.welcomed, p.helloTime = true, s.clock.Now()-p.connectedAt
	if p.producer != nil && p.producer.incarnation != hello.GetIncarnation() {
		// An errand that has had no answer yet is spared, since its ticket may be from the new incarnation.
		p.failErrands(core.Failf(core.PeerLost, "%s has restarted", p), func(e *errand) bool { return !e.in(contacting) })
		p.reset()
	}
	for _, abandon := range p.pendingAbandons {
		p.send(abandon)
	}
	p.pendingAbandons = nil

	p.producer = &producerInfo{name: safelog.Text(hello.GetName()), incarnation: hello.GetIncarnation(), lease: time.Duration(m.GetLeaseNs()), checksum: m.GetChecksum()}
	cache, err := s.cfg.Negotiate(hello)
	if err != nil {
		p.failErrands(core.Failf(core.Incompatible, "%s %s", p, safelog.Text(err.Error())), func(*errand) bool { return true })
		p.remove()
		return
	}
	p.producer.cache, p.producer.overlaps = cache, layout.Overlaps(cache, s.cfg.Cache)
	// A producer whose timeouts are shorter than ours needs our heartbeats sooner.
	p.interval = max(min(s.heartbeat(), time.Duration(m.StallNs)/heartbeatsPerStall, p.producer.lease/renewalsPerLease), time.Millisecond)
	s.clock.Set(&p.heartbeat, p.interval)
	p.renewAll() // the last renewal may have been lost with the last link
	p.updateTransports(m.Transports)
	for _, e := range core.Sorted(p.errands) {
		e.owner.onWelcome()
	}
	p.resendHealthChecks()
	p.dialAhead()
}

const (
	heartbeatsPerStall = 5
	renewalsPerLease   = 4
)

// heartbeat returns the longest time between our heartbeats to a producer.
func (s *Side) heartbeat() time.Duration { return s.cfg.Stall / heartbeatsPerStall }

// onHeartbeat fails a peer that stays silent, renews leases, and resends what is unanswered.
func (p *peer) onHeartbeat() {
	s := p.side
	s.clock.Set(&p.heartbeat, p.interval)
	p.sinceRenew += p.interval
	p.reconnected = false
	if overdue := p.beatAndFailIfOverdue(); !overdue && p.idle() {
		if p.temporary {
			p.remove()
		}
		s.removeIdlePeers(len(s.peers)-s.peerLimit(), (*peer).idle)
	}
	if p.removed() {
		return
	}
	p.trySpare()
	switch {
	case p.link == 0:
		p.connect()
	case !p.welcomed:
		s.sendHello(p.link)
	case p.sinceRenew >= p.producer.lease/renewalsPerLease:
		p.renewAll()
		p.resendHealthChecks()
	default:
		p.sendRenew(&peerpb.Renew{})
		p.resendHealthChecks()
	}
}
