package ledger

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const beatsPerStall = 5

// A peer is the producer at one address. It exists from the first ticket that points there until
// its link breaks with nothing depending on it, or it is lost.
type peer struct {
	address string
	sources map[uint64]*source // by claim

	link      uint64            // 0 between two attempts
	greeted   bool              // this link has been welcomed
	retried   bool              // a link has been replaced since the last beat
	farewells []*peerpb.Request // abandons that wait for the welcome

	producer   *producer // nil before the first welcome
	transports *peerpb.Transports
	ways       []way // by our transports
	doubts     map[uint64]doubt

	using, passedOver string // the transport last chosen, and why not a better one

	beat             timer
	pace             time.Duration
	quiet, unrenewed time.Duration
}

func (p *peer) String() string {
	if p.producer == nil || p.producer.name == "" {
		return "the peer at " + p.address
	}
	return fmt.Sprintf("%s (%s)", p.producer.name, p.address)
}

// makeRoom makes sure that there can be a peer for each ticket, if need be by dropping idle ones.
func (l *Ledger) makeRoom(tickets []Ticket) error {
	excess := len(l.peers) - MaxPeers
	for _, t := range tickets {
		if l.peers[t.Address] == nil {
			excess++
		}
	}
	if excess <= 0 {
		return nil
	}
	idle := slices.DeleteFunc(inOrder(l.peers), func(p *peer) bool {
		return len(p.sources) > 0 || slices.ContainsFunc(tickets, func(t Ticket) bool { return t.Address == p.address })
	})
	if len(idle) < excess {
		return fmt.Errorf("%w: live requests use %d peers, and the limit is %d", ErrBusy, len(l.peers)-len(idle), MaxPeers)
	}
	for _, p := range idle[:excess] {
		l.drop(p)
	}
	return nil
}

func (l *Ledger) attach(s *source) {
	p := l.peers[s.Address]
	if p == nil {
		p = &peer{
			address: s.Address, sources: map[uint64]*source{}, doubts: map[uint64]doubt{},
			ways: make([]way, len(l.plugins)), pace: l.cfg.Stall / beatsPerStall,
		}
		p.beat.fire = func() { l.peerBeat(p) }
		l.peers[p.address] = p
		l.set(&p.beat, p.pace)
		l.connect(p)
	}
	s.peer, p.sources[s.claim] = p, s
}

func (l *Ledger) connect(p *peer) {
	p.link = l.newID()
	l.links[p.link] = p
	l.world.Connect(p.link, p.address)
	l.sayHello(p)
}

func (l *Ledger) sayHello(p *peer) {
	l.world.Send(p.link, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: l.hello}})
}

func (l *Ledger) disconnect(p *peer) {
	if p.link != 0 {
		delete(l.links, p.link)
		l.world.Disconnect(p.link)
	}
	p.link, p.greeted = 0, false
}

// forget discards all that was known of the producer.
func (l *Ledger) forget(p *peer) {
	for i := range p.ways {
		l.retire(p.ways[i].conn)
	}
	clear(p.ways)
	clear(p.doubts)
	p.producer, p.transports, p.using, p.passedOver = nil, nil, "", ""
}

func (l *Ledger) drop(p *peer) {
	l.forget(p)
	l.disconnect(p)
	l.stop(&p.beat)
	delete(l.peers, p.address)
}

// lose fails everything that depends on the peer, and drops it.
func (l *Ledger) lose(p *peer, f failure) {
	for _, s := range inOrder(p.sources) {
		l.fail(s.pull, f)
	}
	l.drop(p)
}

// LinkDown takes the end of a link, or the failure to make one. The code is PeerLost or Unauthorized.
func (l *Ledger) LinkDown(link uint64, code, cause string) {
	p := l.links[link]
	if p == nil {
		return
	}
	refused := !p.greeted
	l.disconnect(p)
	if refused {
		// A request that came after this attempt began may hold a ticket of a host that has
		// started since, and gets an attempt of its own. So does its abandon.
		f := failf(code, "%s cannot be reached: %s", p, safelog.Text(cause))
		for _, s := range inOrder(p.sources) {
			if s.claim < link {
				l.fail(s.pull, f)
			}
		}
		l.forget(p)
		p.farewells = slices.DeleteFunc(p.farewells, func(m *peerpb.Request) bool {
			return m.GetAbandon().GetClaim().GetRef().GetClaim() < link
		})
	}
	switch {
	case len(p.sources) == 0 && len(p.farewells) == 0:
		l.drop(p)
	case refused:
		p.quiet = 0
		l.connect(p)
	case !p.retried: // or else the next beat does it, so that a link that keeps breaking cannot spin
		p.retried = true
		l.connect(p)
	}
}

// LinkReply takes a producer's message.
func (l *Ledger) LinkReply(link uint64, reply *peerpb.Reply) {
	p := l.links[link]
	if p == nil || !p.greeted && reply.GetWelcome() == nil {
		return
	}
	p.quiet = 0
	switch m := reply.Kind.(type) {
	case *peerpb.Reply_Welcome:
		l.welcomed(p, m.Welcome)
	case *peerpb.Reply_Claimed:
		l.claimed(p, m.Claimed)
	case *peerpb.Reply_Renewed:
		l.renewed(p, m.Renewed)
	case *peerpb.Reply_Confirmed:
		l.confirmed(p, m.Confirmed)
	case *peerpb.Reply_Checked:
		l.checked(p, m.Checked)
	case *peerpb.Reply_Transports:
		l.learn(p, m.Transports)
	}
}

func (l *Ledger) welcomed(p *peer, m *peerpb.Welcome) {
	if p.greeted {
		return
	}
	p.greeted = true
	if p.producer != nil && p.producer.incarnation != m.GetHello().GetIncarnation() {
		f := failf(PeerLost, "%s has restarted", p)
		for _, s := range inOrder(p.sources) {
			if s.phase != claiming { // a ticket that has had no answer may be the new host's
				l.fail(s.pull, f)
			}
		}
		l.forget(p)
	}
	for _, farewell := range p.farewells {
		l.world.Send(p.link, farewell)
	}
	p.farewells = nil

	var err error
	if p.producer, err = l.producerOf(m); err != nil {
		p.producer = &producer{name: safelog.Text(m.GetHello().GetName())}
		l.lose(p, failf(Incompatible, "%s %s", p, safelog.Text(err.Error())))
		return
	}
	p.pace = max(min(l.cfg.Stall/beatsPerStall, p.producer.stall/beatsPerStall, p.producer.lease/4), time.Millisecond)
	l.set(&p.beat, p.pace)
	l.renewAll(p) // the last renewal may have been lost with the last link
	l.learn(p, m.Transports)
	for _, s := range inOrder(p.sources) {
		l.ask(s)
	}
	l.askDoubts(p)
}

// peerBeat renews leases and watches for silence.
func (l *Ledger) peerBeat(p *peer) {
	l.set(&p.beat, p.pace)
	p.quiet += p.pace
	p.unrenewed += p.pace
	p.retried = false
	switch {
	case p.quiet >= l.cfg.Stall && p.producer == nil:
		l.lose(p, failf(PeerLost, "%s did not answer our hello within %s", p, l.cfg.Stall))
	case p.quiet >= l.cfg.Stall:
		l.lose(p, failf(Stalled, "nothing came from %s for %s: it is frozen or cut off", p, l.cfg.Stall))
	case p.link == 0:
		l.connect(p)
	case !p.greeted:
		l.sayHello(p)
	case p.unrenewed >= p.producer.lease/4:
		l.renewAll(p)
		l.askDoubts(p)
	default:
		l.sendRenew(p, nil)
		l.askDoubts(p)
	}
}

func (l *Ledger) renewAll(p *peer) {
	var refs []*peerpb.Ref
	for _, s := range inOrder(p.sources) {
		if s.lease != 0 {
			refs = append(refs, s.ref())
		}
	}
	p.unrenewed = 0
	l.sendRenew(p, refs)
}

func (l *Ledger) sendRenew(p *peer, refs []*peerpb.Ref) {
	l.world.Send(p.link, &peerpb.Request{Kind: &peerpb.Request_Renew{
		Renew: &peerpb.Renew{Refs: refs, Seen: p.transports.GetVersion()},
	}})
}

func (l *Ledger) renewed(p *peer, m *peerpb.Renewed) {
	for _, claim := range m.GetGone() {
		// A confirm ends the lease too, and has an answer of its own.
		if s := p.sources[claim]; s != nil && s.phase != confirming {
			l.fail(s.pull, leaseEnded(p))
		}
	}
	l.learn(p, m.GetTransports())
}

// A doubt is a question to the producer about one of its plugins, and what to do with the answer.
type doubt struct {
	question *peerpb.Request
	resolve  func()
}

// doubt calls resolve once p.transports tells the truth about that connection's other end,
// or never if the peer is lost first.
func (l *Ledger) doubt(c *conn, resolve func()) {
	p, id := c.peer, l.newID()
	question := &peerpb.Request{Kind: &peerpb.Request_Check{Check: &peerpb.Check{Id: id, Transport: c.plugin.name, Epoch: c.theirEpoch}}}
	p.doubts[id] = doubt{question, resolve}
	if p.greeted {
		l.world.Send(p.link, question)
	}
}

func (l *Ledger) askDoubts(p *peer) {
	for _, d := range inOrder(p.doubts) {
		l.world.Send(p.link, d.question)
	}
}

func (l *Ledger) checked(p *peer, m *peerpb.Checked) {
	l.learn(p, m.GetTransports())
	if d, ok := p.doubts[m.GetId()]; ok {
		delete(p.doubts, m.GetId())
		d.resolve()
	}
}
