package consumer

import (
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// A probe tests the path to a peer as a pull would use it, with no request at stake. Its errand reads the
// region that the peer's plugin has for this into that of our own plugin, so no cache is touched. If either
// plugin has no such region, the probe is only a dial.
//
// There is one kind of probe for all purposes: an operator's, the test of a route that was set aside, the
// check before a transport is removed, and a plugin's hearing.
type probe struct {
	errand
	deadline core.Timer
	tried    []string // the transports that have failed it
	reasons  []string // and why
	failure  core.Failure
	ended    func(Outcome)
}

// An Outcome is how a probe ended.
type Outcome struct {
	// Failure has the code NoTransport if the peer is there and no transport works.
	core.Failure
	Transport  string // the one that worked
	Carried    bool   // it moved payload, and did not merely connect
	PassedOver string // why the more preferred transports did not
}

// probeRegion is the number of a plugin's region for probes. Region 0 is the cache.
const probeRegion = 1

// Probe says hello to a producer and tries our transports in turn, then calls ended.
func (s *Side) Probe(address string, ended func(Outcome)) error {
	var names []string
	for _, p := range s.plugins.InUse() {
		names = append(names, p.Name)
	}
	return s.probeAddress(address, names, func(o Outcome) {
		if p := s.peers[address]; p != nil && o.Code == "" && p.lastTransport == "" {
			p.lastTransport, p.fallbackReason = o.Transport, o.PassedOver // as a pull would have
		}
		ended(o)
	})
}

// ProbeSelf implements plugins.Consumer.
func (s *Side) ProbeSelf(transport string, ended func(carried bool)) {
	wasPeer := s.peers[s.cfg.Address] != nil
	err := s.probeAddress(s.cfg.Address, []string{transport}, func(o Outcome) {
		if p := s.peers[s.cfg.Address]; !wasPeer && p != nil {
			p.temporary = true
		}
		ended(o.Carried)
	})
	if err != nil {
		ended(false)
	}
}

func (s *Side) probeAddress(address string, transports []string, ended func(Outcome)) error {
	if s.book.Closing() {
		return core.ErrShutdown
	}
	if err := s.makeRoomForPeers([]Ticket{{Address: address}}); err != nil {
		return err
	}
	s.startProbe(address, transports, ended)
	return nil
}

// startProbe tries each of the named transports at most once, in our order of preference. It may call ended
// before it returns.
func (s *Side) startProbe(address string, transports []string, ended func(Outcome)) {
	p, timeout := &probe{ended: ended}, s.cfg.ProbeTimeout(len(transports))
	p.deadline.Fire = func() {
		p.fail(core.Failf(core.NoTransport, "the probe did not finish within %s%s", timeout, p.waitingFor()))
	}
	s.clock.Set(&p.deadline, timeout)
	p.owner, p.id = p, s.clock.NewID()
	p.allowed = func(ours *plugins.Plugin) bool {
		return slices.Contains(transports, ours.Name) && !slices.Contains(p.tried, ours.Name)
	}
	if p.join(s, address); p.peer.welcomed {
		p.onWelcome()
	}
}

// CheckRemaining is this side's part of Ledger.CheckRemaining. For each producer that it probes it calls
// expect, and later gives the function that this returns the reason why we would be cut off, or "".
func (s *Side) CheckRemaining(transports []string, expect func() func(whyNot string)) {
	for _, p := range core.Sorted(s.peers) {
		if p.usesAnotherThan(transports) {
			answered := expect()
			s.startProbe(p.address, transports, func(o Outcome) { answered(o.noTransport()) })
		}
	}
}

// usesAnotherThan reports whether the last pull from the peer used a transport that is not among these.
func (p *peer) usesAnotherThan(transports []string) bool {
	return p.lastTransport != "" && !slices.Contains(transports, p.lastTransport)
}

// noTransport returns the cause if it was the transports that failed, and otherwise "".
func (o Outcome) noTransport() string {
	if o.Code == core.NoTransport {
		return o.Cause
	}
	return ""
}

// maxAskedProbes bounds the probes that one producer can have us run at a time.
const maxAskedProbes = 8

// onProbe runs a probe that the producer has asked for. The answer is of use only on the same link.
func (p *peer) onProbe(m *peerpb.Probe) {
	link := p.link
	answer := func(o Outcome) {
		if p.link == link {
			p.send(&peerpb.Request{Kind: &peerpb.Request_Probed{Probed: &peerpb.Probed{Id: m.GetId(), NoTransport: o.noTransport(), Carried: o.Carried}}})
		}
	}
	if p.askedProbes >= maxAskedProbes || m.GetOnlyIfUsingAnother() && !p.usesAnotherThan(m.Transports) {
		answer(Outcome{})
		return
	}
	var transports []string
	for _, ours := range p.side.plugins.InUse() {
		// Hearings may be frequent, and must not bring forward the probe of a route that is set aside.
		if slices.Contains(m.GetTransports(), ours.Name) && (m.GetOnlyIfUsingAnother() || !p.isAside(ours)) {
			transports = append(transports, ours.Name)
		}
	}
	p.askedProbes++
	p.side.startProbe(p.address, transports, func(o Outcome) {
		p.askedProbes--
		answer(o)
	})
}

func (p *probe) onWelcome() {
	if p.in(contacting) && p.moveTo(admitted) {
		p.start()
	}
}

func (*probe) plan(c *conn) (copies plan.Plan) {
	if size := c.probeBytes(); size > 0 {
		copies = plan.Plan{SrcRegion: probeRegion, DstRegion: probeRegion, Shapes: []plan.Shape{nil}}
		copies.Add(plan.Run{Len: size})
	}
	return copies
}

func (p *probe) mayRetry(on *plugins.Plugin, f core.Failure) bool {
	p.tried, p.reasons = append(p.tried, on.Name), append(p.reasons, f.Cause)
	return true
}

func (p *probe) onCopied() {
	passedOver := strings.Trim(strings.Join(append(p.reasons, p.passedOver), "; "), "; ")
	p.end(Outcome{Transport: p.transport, Carried: p.bytes > 0, PassedOver: passedOver})
}

func (p *probe) failed() bool         { return p.failure.Code != "" }
func (*probe) onStopped(core.Failure) {} // the region for probes is nobody's, so nothing waits for this

func (p *probe) fail(f core.Failure) {
	if p.in(settled) {
		return
	}
	if p.failure = f; p.read != nil {
		p.read.cancel()
	}
	f.Cause = strings.Join(append(p.reasons, f.Cause), "; ")
	p.end(Outcome{Failure: f})
}

func (p *probe) end(o Outcome) {
	p.leave()
	p.peer.side.clock.Stop(&p.deadline)
	p.ended(o)
}
