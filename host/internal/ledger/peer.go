package ledger

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const heartbeatsPerStall = 5

// heartbeat is the longest time between our heartbeats. A producer with shorter timeouts gets them sooner.
func (l *Ledger) heartbeat() time.Duration { return l.cfg.Stall / heartbeatsPerStall }

// A peer is the consumer's state for the producer at one address. It is created by the first ticket
// with that address. It is removed when it fails, or when its link breaks and nothing depends on it.
type peer struct {
	address  string
	sources  map[uint64]*source // by claim
	lastUsed uint64             // the newest claim

	link            uint64            // 0 between two attempts
	welcomed        bool              // the producer has answered the hello on this link
	reconnected     bool              // the link has been reopened since the last heartbeat
	pendingAbandons []*peerpb.Request // to be sent once the link is welcomed

	connectedAt time.Duration
	helloTime   time.Duration // from then to the welcome
	spare       spare

	producer     *producerInfo // nil before the first welcome
	transports   *peerpb.Transports
	routes       map[int]*route // by slot
	healthChecks map[uint64]healthCheck

	lastTransport, fallbackReason string // for Status

	heartbeat   timer
	interval    time.Duration // between heartbeats
	silence     time.Duration // since the producer's last message or payload, counted in heartbeats
	linkSilence time.Duration // the same without the payload
	sinceRenew  time.Duration
}

func (p *peer) String() string {
	if p.producer == nil || p.producer.name == "" {
		return "the peer at " + p.address
	}
	return fmt.Sprintf("%s (%s)", p.producer.name, p.address)
}

func (l *Ledger) attach(s *source) {
	p := l.peers[s.Address]
	if p == nil {
		p = &peer{
			address: s.Address, sources: map[uint64]*source{}, healthChecks: map[uint64]healthCheck{},
			routes: map[int]*route{}, interval: l.heartbeat(),
		}
		p.heartbeat.fire = func() { l.peerHeartbeat(p) }
		l.peers[p.address] = p
		l.setTimer(&p.heartbeat, p.interval)
		l.connect(p)
	}
	s.peer, s.attached, p.sources[s.claim], p.lastUsed = p, l.now, s, s.claim
	l.trySpare(p)
}

func (l *Ledger) connect(p *peer) {
	p.link, p.connectedAt, p.linkSilence = l.openLink(p), l.now, 0
}

func (l *Ledger) openLink(p *peer) (link uint64) {
	link = l.newID()
	l.links[link] = p
	l.io.Connect(link, p.address)
	l.sendHello(link)
	return link
}

// closeLink closes a link, which may be 0.
func (l *Ledger) closeLink(link uint64) {
	if link != 0 {
		delete(l.links, link)
		l.io.Disconnect(link)
	}
}

func (l *Ledger) sendHello(link uint64) {
	l.io.Send(link, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: l.hello}})
}

func (l *Ledger) disconnect(p *peer) {
	l.closeLink(p.link)
	l.dropSpare(p)
	p.link, p.welcomed = 0, false
}

// resetPeer discards everything learned from the producer, and retires the connections to it.
func (l *Ledger) resetPeer(p *peer) {
	for _, rt := range sortedByKey(p.routes) {
		l.retire(rt.conn)
	}
	clear(p.routes)
	clear(p.healthChecks)
	p.producer, p.transports, p.lastTransport, p.fallbackReason = nil, nil, "", ""
}

func (l *Ledger) removePeer(p *peer) {
	l.resetPeer(p)
	l.disconnect(p)
	l.stopTimer(&p.heartbeat)
	delete(l.peers, p.address)
}

// failPeer fails every pull that depends on the peer, and removes it.
func (l *Ledger) failPeer(p *peer, f failure) {
	for _, s := range sortedByKey(p.sources) {
		l.fail(s.pull, f)
	}
	l.removePeer(p)
}

// LinkDown handles a link that ended or could not be opened. The code is PeerLost or Unauthorized.
func (l *Ledger) LinkDown(link uint64, code, cause string) {
	p := l.links[link]
	if p == nil {
		return
	}
	if link == p.spare.link {
		l.dropSpare(p)
		return
	}
	neverWelcomed := !p.welcomed && !l.helloCrowdedOut(p)
	l.disconnect(p)
	if neverWelcomed {
		// Fail only the claims that are older than this attempt. A newer ticket may be from a host that
		// has started since, so its claim, or its abandon, gets another attempt. The ids of claims
		// and links come from one sequence, so they compare by age.
		f := failf(code, "%s cannot be reached: %s", p, safelog.Text(cause))
		if p.transports.GetClosing() && code == PeerLost {
			f = failf(code, "%s has been shut down", p)
		}
		for _, s := range sortedByKey(p.sources) {
			if s.claim < link {
				l.fail(s.pull, f)
			}
		}
		l.resetPeer(p)
		p.pendingAbandons = slices.DeleteFunc(p.pendingAbandons, func(m *peerpb.Request) bool {
			return m.GetAbandon().GetClaim().GetRef().GetClaim() < link
		})
	}
	switch {
	case len(p.sources) == 0 && len(p.pendingAbandons) == 0:
		l.removePeer(p)
	case neverWelcomed:
		p.silence = 0
		l.connect(p)
	case !p.reconnected: // at most once per heartbeat, so that a link that keeps breaking cannot spin
		p.reconnected = true
		l.connect(p)
	}
}

// LinkReply handles a producer's message.
func (l *Ledger) LinkReply(link uint64, reply *peerpb.Reply) {
	p := l.links[link]
	if p == nil || (!p.welcomed || link == p.spare.link) && reply.GetWelcome() == nil {
		return
	}
	if link == p.spare.link {
		l.switchToSpare(p)
	}
	l.LinkAlive(link)
	switch m := reply.Kind.(type) {
	case *peerpb.Reply_Welcome:
		l.onWelcome(p, m.Welcome)
	case *peerpb.Reply_Claimed:
		l.onClaimed(p, m.Claimed)
	case *peerpb.Reply_Renewed:
		l.onRenewed(p, m.Renewed)
	case *peerpb.Reply_Confirmed:
		l.onConfirmed(p, m.Confirmed)
	case *peerpb.Reply_Checked:
		l.onChecked(p, m.Checked)
	case *peerpb.Reply_Transports:
		l.updateTransports(p, m.Transports)
	}
}

func (l *Ledger) onWelcome(p *peer, m *peerpb.Welcome) {
	if p.welcomed {
		return
	}
	p.welcomed, p.helloTime = true, l.now-p.connectedAt
	if p.producer != nil && p.producer.incarnation != m.GetHello().GetIncarnation() {
		f := failf(PeerLost, "%s has restarted", p)
		for _, s := range sortedByKey(p.sources) {
			if s.phase != claiming { // an unanswered ticket may be from the new incarnation
				l.fail(s.pull, f)
			}
		}
		l.resetPeer(p)
	}
	for _, abandon := range p.pendingAbandons {
		l.io.Send(p.link, abandon)
	}
	p.pendingAbandons = nil

	var err error
	if p.producer, err = l.parseWelcome(m); err != nil {
		p.producer = &producerInfo{name: safelog.Text(m.GetHello().GetName())}
		l.failPeer(p, failf(Incompatible, "%s %s", p, safelog.Text(err.Error())))
		return
	}
	p.interval = max(min(l.heartbeat(), p.producer.stall/heartbeatsPerStall, p.producer.lease/4), time.Millisecond)
	l.setTimer(&p.heartbeat, p.interval)
	l.renewAll(p) // the last renewal may have been lost with the last link
	l.updateTransports(p, m.Transports)
	for _, s := range sortedByKey(p.sources) {
		l.sendPending(s)
	}
	l.resendHealthChecks(p)
}

// peerHeartbeat renews leases, resends what is unanswered, and fails a peer that stays silent.
func (l *Ledger) peerHeartbeat(p *peer) {
	l.setTimer(&p.heartbeat, p.interval)
	p.silence += p.interval
	p.linkSilence += p.interval
	p.sinceRenew += p.interval
	p.reconnected = false
	if p.silence >= l.cfg.Stall {
		l.failSilent(p)
	} else if p.idle() {
		l.removeIdlePeers(len(l.peers)-l.peerLimit(), (*peer).idle)
	}
	if l.peers[p.address] != p {
		return
	}
	l.trySpare(p)
	switch {
	case p.link == 0:
		l.connect(p)
	case !p.welcomed:
		l.sendHello(p.link)
	case p.sinceRenew >= p.producer.lease/4:
		l.renewAll(p)
		l.resendHealthChecks(p)
	default:
		l.sendRenew(p, nil)
		l.resendHealthChecks(p)
	}
}

func (l *Ledger) renewAll(p *peer) {
	var refs []*peerpb.Ref
	for _, s := range sortedByKey(p.sources) {
		if s.lease != 0 {
			refs = append(refs, s.ref())
		}
	}
	p.sinceRenew = 0
	l.sendRenew(p, refs)
}

func (l *Ledger) sendRenew(p *peer, refs []*peerpb.Ref) {
	l.io.Send(p.link, &peerpb.Request{Kind: &peerpb.Request_Renew{
		Renew: &peerpb.Renew{Refs: refs, Seen: p.transports.GetVersion()},
	}})
}

func (l *Ledger) onRenewed(p *peer, m *peerpb.Renewed) {
	for _, claim := range m.GetGone() {
		// Our own confirm also ends the lease, so a source that is confirming waits for that answer.
		if s := p.sources[claim]; s != nil && s.phase != confirming {
			l.fail(s.pull, leaseEnded(p))
		}
	}
	for _, claim := range m.GetGiveWay() {
		if s := p.sources[claim]; s != nil {
			l.crowdOut(s)
		}
	}
	l.updateTransports(p, m.GetTransports())
}

// A healthCheck asks the producer whether one of its plugins is alive. resolve runs on the answer.
type healthCheck struct {
	request *peerpb.Request
	resolve func()
}

// checkPeerPlugin asks about the plugin at the other end of c, and calls resolve once the peer's
// transports are up to date. If the peer is reset first, resolve is never called. blame is
// whether that plugin may be at fault.
func (l *Ledger) checkPeerPlugin(c *conn, blame bool, resolve func()) {
	p, id := c.peer, l.newID()
	request := &peerpb.Request{Kind: &peerpb.Request_Check{Check: &peerpb.Check{
		Id: id, Transport: c.plugin.name, Epoch: c.theirEpoch, Complaint: blame && !c.complained,
	}}}
	c.complained = c.complained || blame
	p.healthChecks[id] = healthCheck{request, resolve}
	if p.welcomed {
		l.io.Send(p.link, request)
	}
}

func (l *Ledger) resendHealthChecks(p *peer) {
	for _, d := range sortedByKey(p.healthChecks) {
		l.io.Send(p.link, d.request)
	}
}

func (l *Ledger) onChecked(p *peer, m *peerpb.Checked) {
	l.updateTransports(p, m.GetTransports())
	if d, ok := p.healthChecks[m.GetId()]; ok {
		delete(p.healthChecks, m.GetId())
		d.resolve()
	}
}
