package consumer

import (
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// A probe finds out which transport a pull from a peer would use. Its errand has nothing to copy, so it is
// done as soon as a transport has connected.
type probe struct {
	errand
	deadline core.Timer
	failure  core.Failure
	ended    func(transport string, f core.Failure)
}

// Probe says hello to a producer and dials it, then calls ended with the outcome.
func (s *Side) Probe(address string, ended func(transport string, f core.Failure)) error {
	if s.book.Closing() {
		return core.ErrShutdown
	}
	if err := s.makeRoomForPeers([]Ticket{{Address: address}}); err != nil {
		return err
	}
	p, timeout := &probe{ended: ended}, s.cfg.Pull
	p.deadline.Fire = func() {
		p.fail(core.Failf(core.Timeout, "no transport connected within %s%s", timeout, p.waitingFor()))
	}
	s.clock.Set(&p.deadline, timeout)
	p.owner, p.id = p, s.clock.NewID()
	if p.join(s, address); p.peer.welcomed {
		p.onWelcome()
	}
	return nil
}

func (p *probe) onWelcome() {
	if p.in(contacting) && p.moveTo(admitted) {
		p.start()
	}
}

func (*probe) plan() plan.Plan        { return plan.Plan{} }
func (p *probe) onCopied()            { p.end() }
func (p *probe) failed() bool         { return p.failure.Code != "" }
func (*probe) onStopped(core.Failure) {}

func (p *probe) fail(f core.Failure) {
	if !p.in(settled) {
		p.failure = f
		p.end()
	}
}

func (p *probe) end() {
	p.leave()
	p.peer.side.clock.Stop(&p.deadline)
	p.ended(p.transport, p.failure)
}
