package consumer

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// A Ticket is a host.Ticket whose form has been checked.
type Ticket struct{ Address, Key, Incarnation string }

// Options are those of a hold or a pull. A duration of 0 stands for what the settings say.
type Options struct {
	Timeout   time.Duration
	OfferWait time.Duration // for an offer whose ticket was written ahead
	Note      string        // for the offers' events
	PartOf    string        // see Book.Admit
}

// A pull is the consumer's request: a Pull, or a Hold and the Pull that continues it. Its steps are
// claim, read and confirm, and all of its sources finish one step before any starts the next. An open
// offer takes several rounds of reading. A pull that has failed ends as soon as none of its reads can write.
type pull struct {
	*core.Request
	side      *Side
	sources   []*source
	offerWait time.Duration
	note      string // our engine's
	heard     string // the last note that an offer has had
	watch     *watch // of a hold

	holding   bool // Pull has not been called yet
	grouped   bool // that call named its groups
	patient   bool // its deadline includes the wait for its offers, and is shortened once they are complete
	lastRound bool // no offer is open any more, so the tables and the present round are final

	calledAt  time.Duration
	startedAt time.Duration // when its first read began
	copiedAt  time.Duration // when its last read was over, and the confirms began

	failure core.Failure
	// unfenced overrides any other failure, since the engine must not reuse the blocks.
	unfenced core.Failure
}

// Hold claims and renews leases until Pull is called with the same id.
func (s *Side) Hold(by core.Caller, id string, tickets []Ticket, options Options) error {
	a, err := s.book.Account(by)
	if err != nil {
		return err
	}
	if err := s.book.Admit(a, id, options.PartOf, nil); err != nil {
		return err
	}
	if err := s.makeRoomForPeers(tickets); err != nil {
		return err
	}
	p := s.newPull(a, id, options)
	p.holding, p.calledAt = true, s.clock.Now()
	s.book.Begin(p.Request, core.Hold, nil)
	p.setDeadline("no pull followed the hold", cmp.Or(options.Timeout, s.cfg.Hold))
	p.claimAll(tickets)
	return nil
}

// Pull copies the extents' tokens into their blocks.
func (s *Side) Pull(by core.Caller, id string, tickets []Ticket, extents []core.Extent, options Options) error {
	a, err := s.book.Account(by)
	if err != nil {
		return err
	}
	tables, err := s.book.NewTables(extents)
	if err != nil {
		return err
	}
	if p := holdOf(a, id); p != nil {
		if !p.hasTickets(tickets) {
			return fmt.Errorf("%w: the hold %q has other tickets", core.ErrConflict, id)
		}
		if options.Note != "" {
			return fmt.Errorf("%w: the hold %q has claimed the leases already, so it is too late for a note", core.ErrInvalid, id)
		}
		if err := cmp.Or(s.book.AdmitBlocks(a, tables), s.book.CheckFree(tables, core.Pull)); err != nil {
			return err
		}
		p.begin(extents, tables, options)
		p.prolongOfferWait(options.OfferWait)
		p.advance()
		return nil
	}

	if err := cmp.Or(s.book.Admit(a, id, options.PartOf, tables), s.book.CheckFree(tables, core.Pull)); err != nil {
		return err
	}
	if err := s.makeRoomForPeers(tickets); err != nil {
		return err
	}
	p := s.newPull(a, id, options)
	p.begin(extents, tables, options)
	p.claimAll(tickets)
	return nil
}

func (s *Side) newPull(a *core.Account, id string, options Options) *pull {
	p := &pull{side: s, offerWait: options.OfferWait, note: options.Note}
	p.Request = a.NewRequest(id, p)
	return p
}

// holdOf returns the live hold with that id, or nil.
func holdOf(a *core.Account, id string) *pull {
	if r := a.Request(id); r != nil {
		if p, ok := r.Role.(*pull); ok && p.holding {
			return p
		}
	}
	return nil
}

// begin records the call of Pull.
func (p *pull) begin(extents []core.Extent, tables core.Tables, options Options) {
	p.holding, p.calledAt = false, p.side.clock.Now()
	p.grouped = !slices.ContainsFunc(extents, func(e core.Extent) bool { return e.Group == "" })
	p.side.book.Begin(p.Request, core.Pull, tables)
	p.patient = options.Timeout == 0 && options.OfferWait > 0
	p.setDeadline("the pull did not finish", cmp.Or(options.Timeout, options.OfferWait+p.side.cfg.Pull))
}

// onOffersComplete is called whenever every source has been granted, and no offer is open.
func (p *pull) onOffersComplete() {
	p.watch.end(core.Failure{})
	if cfg := p.side.cfg; p.patient && p.Deadline.At() > p.side.clock.Now()+cfg.Pull {
		p.setDeadline("the pull did not finish", cfg.Pull)
	}
	p.patient = false
}

// prolongOfferWait sends the unanswered claims again, with the pull's wait if that is longer than its hold's.
func (p *pull) prolongOfferWait(wait time.Duration) {
	if wait == 0 {
		return
	}
	p.offerWait = max(wait, p.waitForOffer())
	for _, s := range p.sources {
		if s.in(contacting) {
			s.waitEnds = 0
			s.sendPending()
		}
	}
}

func (p *pull) waitForOffer() time.Duration { return cmp.Or(p.offerWait, p.side.cfg.Stall) }

func (p *pull) setDeadline(what string, timeout time.Duration) {
	p.Deadline.Fire = func() { p.fail(core.Failf(core.Timeout, "%s within %s%s", what, timeout, p.waitingFor())) }
	p.side.clock.Set(&p.Deadline, timeout)
}

// hasTickets reports whether these are the pull's tickets, in any order.
func (p *pull) hasTickets(tickets []Ticket) bool {
	return len(tickets) == len(p.sources) && !slices.ContainsFunc(p.sources, func(s *source) bool {
		return !slices.ContainsFunc(tickets, func(t Ticket) bool { return t.Address == s.Address && t.Key == s.Key })
	})
}

func (p *pull) claimAll(tickets []Ticket) {
	var repeated string
	for i, t := range tickets {
		s := &source{pull: p, Ticket: t}
		s.owner, s.id = s, p.side.clock.NewID()
		p.sources = append(p.sources, s)
		if slices.ContainsFunc(tickets[:i], func(o Ticket) bool { return o.Address == t.Address }) {
			repeated = t.Address
		}
	}
	for _, s := range p.sources {
		s.join(p.side, s.Address)
	}
	if repeated != "" {
		p.fail(core.Failf(core.Incompatible, "two tickets are from the same rank, at %s: a pull needs one from each of the producer's ranks", repeated))
		return
	}
	for _, s := range p.sources {
		s.sendPending()
	}
}

// anyIn reports whether some source is in one of the phases.
func (p *pull) anyIn(phases phase) bool {
	return slices.ContainsFunc(p.sources, func(s *source) bool { return s.in(phases) })
}

// advance takes the pull's next step, if all of its sources are ready for it.
func (p *pull) advance() {
	switch {
	case p.failed() || p.anyIn(contacting|inRound):
	case !p.lastRound:
		if due, err := p.planNextRound(); err != nil {
			p.fail(core.Failure{Code: core.Incompatible, Cause: err.Error()})
		} else if due {
			p.startRound()
		}
	case p.anyIn(copied):
		p.copiedAt = p.side.clock.Now()
		for _, s := range p.sources {
			if s.in(copied) {
				s.confirm()
			}
		}
	case !p.anyIn(^settled):
		p.endIfStopped()
	}
}

func (p *pull) startRound() {
	for _, s := range p.sources {
		switch {
		case !s.in(admitted): // it has nothing to read from its producer, or the pull has just failed
		case len(s.to) == 0:
			s.moveTo(copied)
		default:
			s.start()
		}
	}
	p.advance()
}

func (p *pull) failed() bool { return p.failure.Code != "" }

func (p *pull) Abort(f core.Failure) { p.fail(f) }

// fail marks a pull as failed. The first failure is the one reported. Its shares are abandoned at
// once, even while reads are running: the pull can no longer end ok, so it does not matter if a
// producer reuses the blocks.
func (p *pull) fail(f core.Failure) {
	if p.failed() || p.Ended() {
		return
	}
	p.failure = f
	p.watch.end(f)
	p.side.clock.Stop(&p.Deadline)
	for _, s := range p.sources {
		s.abandon()
		if s.read != nil {
			s.read.cancel()
		}
	}
	p.endIfStopped()
}

// endIfStopped ends a pull that is confirmed or has failed. If one of its reads may still write, it does
// nothing, and is called again when that read has stopped.
func (p *pull) endIfStopped() {
	if slices.ContainsFunc(p.sources, func(s *source) bool { return s.read != nil }) {
		return
	}
	f := cmp.Or(p.unfenced, p.failure)
	e := core.Event{Op: "pull", Code: f.Code, Cause: f.Cause, Transport: p.transports(), Peers: p.peers(), Times: p.times(), Note: p.heard}
	if p.failed() {
		e.Invalid = p.invalidBlocks()
	} else {
		_, e.Bytes = p.progress()
	}
	p.side.book.End(p.Request, e)
}

func (p *pull) invalidBlocks() (all []core.InvalidBlocks) {
	for i, t := range p.Tables {
		if !t.Named {
			continue
		}
		g, invalid := p.side.cfg.Cache.Groups[i], core.InvalidBlocks{Blocks: t.Reserved}
		// Leave out the reserved blocks that turned out not to be needed. A stage that holds no layer of a
		// group never learns which those are.
		if p.lastRound && g.Bytes > 0 && len(t.Blocks) < len(t.Reserved) {
			invalid.Blocks = slices.Clone(t.Blocks) // a copy, so that the event does not keep the others in memory
		}
		if p.grouped {
			invalid.Group = g.Name
		}
		all = append(all, invalid)
	}
	return all
}
