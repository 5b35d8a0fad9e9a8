package ledger

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

// A Ticket is a host.Ticket whose form has been checked.
type Ticket struct{ Address, Key, Incarnation string }

// A pull is the consumer's request: a Pull, or a Hold and the Pull that continues it. Its steps are
// claim, read and confirm, and all of its sources finish one step before any starts the next. A pull
// that has failed ends as soon as none of its reads can write.
type pull struct {
	*request
	sources []*source
	probe   func(Event) // set for a Probe, which ends as soon as a transport connects

	// From the call of Pull.
	pullCalled bool
	span       layout.Span // End is 0 until resolved, if the pull takes all that was offered
	table      layout.Table
	called     time.Duration

	resolved bool          // span and table are final
	started  time.Duration // when its first read began
	failure  failure
	// unfenced overrides any other failure, since the engine must not reuse the blocks.
	unfenced failure
}

// Hold claims and renews leases until Pull is called with the same id.
func (l *Ledger) Hold(id string, tickets []Ticket, timeout time.Duration) error {
	if err := l.admit(id); err != nil {
		return err
	}
	if err := l.makeRoomForPeers(tickets); err != nil {
		return err
	}
	p := newPull(id)
	l.begin(p.request, &l.live.Holds)
	l.setDeadline(p, "no pull followed the hold", timeout)
	l.claimAll(p, tickets)
	return nil
}

// Pull copies a span's tokens into blocks. A span that ends at 0 takes all that was offered.
func (l *Ledger) Pull(id string, tickets []Ticket, blocks []int, span layout.Span, timeout time.Duration) (err error) {
	var table layout.Table
	var reserved []uint32
	if span.End == 0 {
		table, reserved, err = l.blocks.openTable(blocks, span.Skip)
	} else {
		table, err = l.blocks.table(blocks, span)
		reserved = table.Blocks
	}
	if err != nil {
		return err
	}

	var p *pull
	if r := l.ids[id]; r != nil && r.pull != nil && !r.pull.pullCalled {
		if p = r.pull; !p.hasTickets(tickets) {
			return fmt.Errorf("%w: the hold %q has other tickets", ErrConflict, id)
		}
	} else if err := l.admit(id); err != nil {
		return err
	}
	if err := l.blocks.checkFree(reserved, forWriting); err != nil {
		return err
	}

	held := p != nil
	if held {
		l.live.Holds--
	} else if err := l.makeRoomForPeers(tickets); err != nil {
		return err
	} else {
		p = newPull(id)
	}
	p.pullCalled, p.span, p.table, p.reserved, p.called = true, span, table, reserved, l.now
	l.begin(p.request, &l.live.Pulls)
	l.blocks.reserve(reserved, forWriting)
	l.setDeadline(p, "the pull did not finish", timeout)
	if held {
		l.advance(p)
	} else {
		l.claimAll(p, tickets)
	}
	return nil
}

// Probe says hello to a producer and dials it, then calls ended with the outcome.
func (l *Ledger) Probe(address string, timeout time.Duration, ended func(Event)) error {
	tickets := []Ticket{{Address: address}}
	if l.draining {
		return ErrShutdown
	}
	if err := l.makeRoomForPeers(tickets); err != nil {
		return err
	}
	p := newPull("")
	p.probe = ended
	l.setDeadline(p, "no transport connected", timeout)
	l.claimAll(p, tickets)
	return nil
}

func newPull(id string) *pull {
	p := &pull{}
	p.request = &request{id: id, pull: p}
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
	slowest := slices.MinFunc(p.sources, func(a, b *source) int { return cmp.Compare(a.phase, b.phase) }).phase
	switch {
	case p.failed() || slowest == claiming:
	case !p.resolved:
		if f := l.resolveSpan(p); f.code != "" {
			l.fail(p, f)
		} else if p.resolved {
			l.readAll(p)
		}
	case slowest == copied:
		for _, s := range p.sources {
			if s.phase == copied {
				l.confirmSource(s)
			}
		}
	case slowest == settled:
		l.endPull(p)
	}
}

// resolveSpan checks the answers to the claims. Unless the pull is still a hold, it then fixes which
// tokens go into which blocks.
func (l *Ledger) resolveSpan(p *pull) failure {
	var ranks []*layout.Geometry
	var needed []*source
	for _, s := range p.sources {
		ranks = append(ranks, s.producer.cache)
		if s.phase == granted {
			needed = append(needed, s)
		}
	}
	if err := layout.WholeProducer(ranks); err != nil {
		return failure{Incompatible, err.Error()}
	}
	if !p.pullCalled {
		return failure{}
	}

	span := p.span
	for _, s := range needed {
		if span.End == 0 {
			span.End = s.offered.End
		}
		if p.span.End == 0 && s.offered.End != span.End {
			return failf(Incompatible, "the producer's ranks offer different numbers of tokens, %d and %d", span.End, s.offered.End)
		}
		if !s.offered.Covers(span) {
			return failf(Incompatible, "the pull asks for tokens %d to %d, but %s offers %d to %d", span.Skip, span.End, s.peer, s.offered.Skip, s.offered.End)
		}
	}
	first, end := l.cfg.Cache.Entries(span)
	if end-first > len(p.table.Blocks) {
		return failf(Incompatible, "the offered tokens %d to %d need %d blocks, and the pull gives %d for them", span.Skip, span.End, end-first, len(p.table.Blocks))
	}

	p.span, p.table.Blocks, p.resolved = span, p.table.Blocks[:end-first], true
	return failure{}
}

func (l *Ledger) readAll(p *pull) {
	for _, s := range p.sources {
		switch {
		case s.phase != granted || p.failed():
		case p.span.Empty():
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
	e := Event{Op: "pull", Code: f.code, Cause: f.cause}
	var transports []string
	for _, s := range p.sources {
		if s.transport != "" && !slices.Contains(transports, s.transport) {
			transports = append(transports, s.transport)
		}
		if !p.failed() {
			e.Bytes += s.bytes
		}
	}
	slices.Sort(transports)
	e.Transport = strings.Join(transports, ",")

	if p.probe != nil {
		l.stopTimer(&p.deadline)
		p.probe(e)
		return
	}
	if transports != nil {
		e.Queued, e.Transfer = p.started-p.called, l.now-p.started
	}
	if p.failed() {
		blocks := p.reserved
		if p.resolved {
			blocks = p.table.Blocks
		}
		e.InvalidBlocks = make([]int, len(blocks))
		for i, b := range blocks {
			e.InvalidBlocks[i] = int(b)
		}
	}
	l.end(p.request, e)
}

// waitingFor says what the pull is waiting for, as the end of a timeout's cause.
func (p *pull) waitingFor() string {
	for _, s := range p.sources {
		if format, ok := waitingFormats[s.phase]; ok {
			return fmt.Sprintf(format, s.peer)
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
