package ledger

import "fmt"

// A Caller is whoever makes requests and takes their events: an attached engine, or Anyone. Each has
// ids and events of its own.
type Caller uint64

// Anyone stands for all callers that have not attached.
const Anyone Caller = 0

// maxKeptBlocks bounds the block numbers that a caller's live requests and unacknowledged events hold
// together, beyond one for each block of the cache. They take 4 bytes each.
const maxKeptBlocks = 1 << 24

var (
	errDetached = fmt.Errorf("%w: this engine is no longer attached", ErrConflict)
	errUnfenced = fmt.Errorf("%w: a plugin could not be killed and may still write to this arena: restart the host", ErrConflict)
)

// An account is the state of one Caller.
type account struct {
	caller  Caller
	name    string
	ids     map[string]*request // until the event is acknowledged
	events  []Event             // not yet acknowledged
	lastSeq uint64
	blocks  int // see maxKeptBlocks
}

func newAccount(c Caller, name string) *account {
	return &account{caller: c, name: name, ids: map[string]*request{}}
}

func (l *Ledger) account(c Caller) (*account, error) {
	switch {
	case c == Anyone:
		return l.anyone, nil
	case l.engine != nil && l.engine.caller == c:
		return l.engine, nil
	}
	return nil, errDetached
}

func (l *Ledger) accounts() []*account {
	if l.engine == nil {
		return []*account{l.anyone}
	}
	return []*account{l.anyone, l.engine}
}

// Attach makes an engine the arena's owner, and ends every live request: those rest on what an
// earlier owner kept there. The engine must leave the arena alone until Fenced says otherwise.
func (l *Ledger) Attach(name string) (Caller, error) {
	switch {
	case l.closing:
		return 0, ErrShutdown
	case l.unfenced:
		return 0, errUnfenced
	case l.engine != nil:
		return 0, fmt.Errorf("%w: %s is attached, and a host has one engine at a time", ErrConflict, l.engine.name)
	}
	l.evict(l.anyone, failf(Cancelled, "%s has attached, and taken over the arena", name))
	l.engine = newAccount(Caller(l.newID()), name)
	return l.engine.caller, nil
}

// Vacate ends the live requests of callers that have not attached, since the arena is about to be
// given to another such caller. That must leave the arena alone until Fenced says otherwise.
func (l *Ledger) Vacate() {
	l.evict(l.anyone, failf(Cancelled, "another engine has mapped the arena"))
}

// Detach ends an attached engine's requests, and drops their events.
func (l *Ledger) Detach(c Caller) {
	if a := l.engine; a != nil && a.caller == c {
		l.engine = nil
		l.evict(a, failf(Cancelled, "%s, which made the request, has gone", a.name))
	}
}

// Attached returns the attached engine's name, or "".
func (l *Ledger) Attached() string {
	if l.engine == nil {
		return ""
	}
	return l.engine.name
}

func (l *Ledger) evict(a *account, f failure) {
	for _, r := range sortedByKey(a.ids) {
		if !r.ended && !r.evicted {
			if l.abort(r, f); !r.ended { // a pull that a plugin is reading
				r.evicted, l.evicted = true, append(l.evicted, r)
			}
		}
	}
}

// Fenced reports whether all requests from before the last Attach or Vacate have ended. It returns an error
// if one of them may write for ever.
func (l *Ledger) Fenced() (bool, error) {
	if l.unfenced {
		return false, errUnfenced
	}
	return len(l.evicted) == 0, nil
}

// admit returns nil if the account may have a new request with this id and so many blocks.
func (l *Ledger) admit(a *account, id string, blocks int) error {
	switch {
	case l.closing:
		return ErrShutdown
	case l.drained:
		return drainedError{}
	case a.ids[id] != nil:
		return fmt.Errorf("%w: the id %q is live until its event is acknowledged", ErrConflict, id)
	case len(a.ids) >= MaxLive:
		return fmt.Errorf("%w: %d ids are live, of which %d only wait for their events to be acknowledged", ErrBusy, len(a.ids), len(a.events))
	}
	return l.admitBlocks(a, blocks)
}

func (l *Ledger) admitBlocks(a *account, blocks int) error {
	if a.blocks+blocks > maxKeptBlocks+l.totalBlocks {
		return fmt.Errorf("%w: live requests and %d unacknowledged events list %d blocks", ErrBusy, len(a.events), a.blocks)
	}
	return nil
}

// Events returns a caller's unacknowledged events, oldest first. The result is valid until the next
// input.
func (l *Ledger) Events(c Caller) ([]Event, error) {
	a, err := l.account(c)
	if err != nil {
		return nil, err
	}
	return a.events, nil
}

// Acknowledge forgets a caller's events up to seq, which frees their ids.
func (l *Ledger) Acknowledge(c Caller, seq uint64) error {
	a, err := l.account(c)
	if err != nil {
		return err
	}
	if seq > a.lastSeq {
		return fmt.Errorf("%w: event %d has not been issued; the last is %d", ErrInvalid, seq, a.lastSeq)
	}
	for len(a.events) > 0 && a.events[0].Seq <= seq {
		delete(a.ids, a.events[0].ID)
		a.blocks -= a.events[0].Blocks()
		a.events[0], a.events = Event{}, a.events[1:]
	}
	return nil
}
