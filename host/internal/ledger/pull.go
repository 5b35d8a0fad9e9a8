package ledger

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// A Ticket is a host.Ticket whose form has been checked.
type Ticket struct{ Address, Key, Incarnation string }

// Patience is how long a hold or a pull may wait. A 0 stands for what the settings say.
type Patience struct {
	Timeout   time.Duration
	OfferWait time.Duration // for an offer whose ticket was written ahead
}

// A pull is the consumer's request: a Pull, or a Hold and the Pull that continues it. Its steps are
// claim, read and confirm, and all of its sources finish one step before any starts the next. An open
// offer takes several rounds of reading. A pull that has failed ends as soon as none of its reads can write.
type pull struct {
	*request
	sources   []*source
	offerWait time.Duration
	probe     func(Event) // set for a Probe, which ends as soon as a transport connects

	// From the call of Pull.
	pullCalled bool
	grouped    bool // it named its groups
	blocks     int  // that the present round writes
	called     time.Duration

	resolved bool          // its tables are final, and so is the present round
	started  time.Duration // when its first read began
	copied   time.Duration // when its last read was over, and the confirms began
	failure  failure
	// unfenced overrides any other failure, since the engine must not reuse the blocks.
	unfenced failure
}

// Hold claims and renews leases until Pull is called with the same id.
func (l *Ledger) Hold(by Caller, id string, tickets []Ticket, wait Patience) error {
	a, err := l.account(by)
	if err != nil {
		return err
	}
	if err := l.admit(a, id, 0); err != nil {
		return err
	}
	if err := l.makeRoomForPeers(tickets); err != nil {
		return err
	}
	p := newPull(a, id)
	l.begin(p.request, &l.live.Holds, nil)
	p.called, p.offerWait = l.now, wait.OfferWait
	l.setDeadline(p, "no pull followed the hold", cmp.Or(wait.Timeout, l.cfg.Hold))
	l.claimAll(p, tickets)
	return nil
}

// Pull copies the extents' tokens into their blocks. An extent that ends at 0 takes all that was
// offered of its group.
func (l *Ledger) Pull(by Caller, id string, tickets []Ticket, extents []Extent, wait Patience) error {
	a, err := l.account(by)
	if err != nil {
		return err
	}
	tables, err := l.newTables(extents, forWriting)
	if err != nil {
		return err
	}

	var p *pull
	if r := a.ids[id]; r != nil && r.pull != nil && !r.pull.pullCalled {
		if p = r.pull; !p.hasTickets(tickets) {
			return fmt.Errorf("%w: the hold %q has other tickets", ErrConflict, id)
		}
		err = l.admitBlocks(a, tables.size())
	} else {
		err = l.admit(a, id, tables.size())
	}
	if err := cmp.Or(err, l.checkFree(tables, forWriting)); err != nil {
		return err
	}

	held := p != nil
	if held {
		l.live.Holds--
	} else if err := l.makeRoomForPeers(tickets); err != nil {
		return err
	} else {
		p = newPull(a, id)
	}
	p.pullCalled, p.called = true, l.now
	p.grouped = !slices.ContainsFunc(extents, func(e Extent) bool { return e.Group == "" })
	l.begin(p.request, &l.live.Pulls, tables)
	l.setDeadline(p, "the pull did not finish", cmp.Or(wait.Timeout, l.cfg.Pull))
	if !held {
		p.offerWait = wait.OfferWait
		l.claimAll(p, tickets)
		return nil
	}
	if wait.OfferWait != 0 {
		p.offerWait = max(wait.OfferWait, cmp.Or(p.offerWait, l.cfg.Stall)) // a pull never shortens its hold's wait
		for _, s := range p.sources {
			if s.phase == claiming {
				l.sendPending(s)
			}
		}
	}
	l.advance(p)
	return nil
}

// Probe says hello to a producer and dials it, then calls ended with the outcome.
func (l *Ledger) Probe(address string, ended func(Event)) error {
	tickets := []Ticket{{Address: address}}
	if l.closing {
		return ErrShutdown
	}
	if err := l.makeRoomForPeers(tickets); err != nil {
		return err
	}
	p := newPull(nil, "")
	p.probe = ended
	l.setDeadline(p, "no transport connected", l.cfg.Pull)
	l.claimAll(p, tickets)
	return nil
}

func newPull(a *account, id string) *pull {
	p := &pull{}
	p.request = &request{id: id, account: a, pull: p}
	return p
}

func (l *Ledger) setDeadline(p *pull, what string, timeout time.Duration) {
	p.deadline.fire = func() { l.fail(p, failf(Timeout, "%s within %s%s", what, timeout, p.waitingFor())) }
	l.setTimer(&p.deadline, timeout)
}

// hasTickets reports whether these are the pull's tickets, in any order.
func (p *pull) hasTickets(tickets []Ticket) bool {
	return len(tickets) == len(p.sources) && !slices.ContainsFunc(p.sources, func(s *source) bool {
		return !slices.ContainsFunc(tickets, func(t Ticket) bool { return t.Address == s.Address && t.Key == s.Key })
	})
}

func (l *Ledger) claimAll(p *pull, tickets []Ticket) {
	var repeated string
	for i, t := range tickets {
		p.sources = append(p.sources, &source{pull: p, Ticket: t, claim: l.newID()})
		if slices.ContainsFunc(tickets[:i], func(o Ticket) bool { return o.Address == t.Address }) {
			repeated = t.Address
		}
	}
	for _, s := range p.sources {
		l.attach(s)
	}
	if repeated != "" {
		l.fail(p, failf(Incompatible, "two tickets are from the same rank, at %s: a pull needs one from each of the producer's ranks", repeated))
		return
	}
	for _, s := range p.sources {
		l.sendPending(s)
	}
}

// advance takes the pull's next step, if all of its sources are ready for it.
func (l *Ledger) advance(p *pull) {
	switch slowest := p.slowest(); {
	case p.failed() || slowest == claiming:
	case !p.resolved:
		if slices.ContainsFunc(p.sources, (*source).inRound) {
			return
		}
		if due, err := l.resolve(p); err != nil {
			l.fail(p, failure{Incompatible, err.Error()})
		} else if due {
			l.readAll(p)
		}
	case slowest == copied:
		p.copied = l.now
		for _, s := range p.sources {
			if s.phase == copied {
				l.confirmSource(s)
			}
		}
	case slowest == settled:
		l.endPull(p)
	}
}

func (p *pull) slowest() phase {
	return slices.MinFunc(p.sources, func(a, b *source) int { return cmp.Compare(a.phase, b.phase) }).phase
}

func (l *Ledger) readAll(p *pull) {
	for _, s := range p.sources {
		switch {
		case s.phase != granted || p.failed():
		case len(s.to) == 0:
			s.phase = copied
		default:
			l.routeSource(s)
		}
	}
	l.advance(p)
}

func (p *pull) failed() bool { return p.failure.code != "" }

// fail marks a pull as failed. The first failure is the one reported. Its shares are abandoned at
// once, even while reads are running: the pull can no longer end ok, so it does not matter if a
// producer reuses the blocks.
func (l *Ledger) fail(p *pull, f failure) {
	if p.failed() || p.ended {
		return
	}
	p.failure = f
	l.stopTimer(&p.deadline)
	for _, s := range p.sources {
		l.abandonSource(s)
		if s.read != nil {
			l.cancelRead(s.read)
		}
	}
	l.endPull(p)
}

// endPull ends a pull that is confirmed or has failed. If one of its reads may still write, it does
// nothing, and finishRead calls it again later.
func (l *Ledger) endPull(p *pull) {
	if slices.ContainsFunc(p.sources, func(s *source) bool { return s.read != nil }) {
		return
	}
	f := cmp.Or(p.unfenced, p.failure)
	e := Event{Op: "pull", Code: f.code, Cause: f.cause, Transport: p.transports(), Peers: p.peers(), Times: p.times(l.now)}
	if !p.failed() {
		_, e.Bytes = p.progress()
	}

	if p.probe != nil {
		l.stopTimer(&p.deadline)
		p.probe(e)
		return
	}
	if p.failed() {
		e.Invalid = l.invalidBlocks(p)
	}
	l.end(p.request, e)
}

func (l *Ledger) invalidBlocks(p *pull) (all []InvalidBlocks) {
	for i, t := range p.tables {
		if !t.named {
			continue
		}
		g, invalid := l.cfg.Cache.Groups[i], InvalidBlocks{Blocks: t.reserved}
		// A stage that holds no layer of a group never learns which of its blocks were spares.
		if p.resolved && g.Bytes > 0 && len(t.Blocks) < len(t.reserved) {
			invalid.Blocks = slices.Clone(t.Blocks) // or the event would keep the spares in memory
		}
		if p.grouped {
			invalid.Group = g.Name
		}
		all = append(all, invalid)
	}
	return all
}

// waitingFor says what the pull is waiting for, as the end of a timeout's cause.
func (p *pull) waitingFor() string {
	for _, s := range p.sources {
		if format, ok := waitingFormats[s.phase]; ok {
			return fmt.Sprintf(format, s.peer)
		}
	}
	for _, s := range p.sources {
		if s.open && p.pullCalled {
			return fmt.Sprintf(", and was waiting for %s to complete its offer", s.peer)
		}
	}
	return ""
}

var waitingFormats = map[phase]string{
	claiming:   ", and was waiting for %s to answer its claim",
	waiting:    ", and was waiting for a transport to %s",
	reading:    ", and was reading from %s",
	diagnosing: ", and was asking %s why a read had failed",
	confirming: ", and was waiting for %s to confirm",
}
