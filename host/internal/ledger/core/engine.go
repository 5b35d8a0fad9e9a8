package core

import "fmt"

// A Caller is whoever makes requests and takes their events: an attached engine, or Anyone. Each has
// ids and events of its own.
type Caller uint64

// Anyone stands for all callers that have not attached.
const Anyone Caller = 0

var (
	errDetached = fmt.Errorf("%w: this engine is no longer attached", ErrConflict)
	errUnfenced = fmt.Errorf("%w: a plugin could not be killed and may still write to this arena: restart the host", ErrConflict)
)

// An Account has one Caller's requests and events.
type Account struct {
	caller  Caller
	name    string
	ids     map[string]*Request // until the event is acknowledged
	events  []Event             // not yet acknowledged
	lastSeq uint64
	blocks  int // see maxKeptBlocks
}

func newAccount(c Caller, name string) *Account {
	return &Account{caller: c, name: name, ids: map[string]*Request{}}
}

// Request returns the request with that id, whose event has not been acknowledged, or nil.
func (a *Account) Request(id string) *Request { return a.ids[id] }

// NewRequest returns a request for Book.Begin.
func (a *Account) NewRequest(id string, role Role) *Request {
	return &Request{ID: id, Role: role, account: a}
}

// Account returns a caller's account, or an error if that engine is no longer attached.
func (b *Book) Account(c Caller) (*Account, error) {
	switch {
	case c == Anyone:
		return b.anyone, nil
	case b.engine != nil && b.engine.caller == c:
		return b.engine, nil
	}
	return nil, errDetached
}

func (b *Book) accounts() []*Account {
	if b.engine == nil {
		return []*Account{b.anyone}
	}
	return []*Account{b.anyone, b.engine}
}

// Attach makes an engine the arena's owner. It fails every live request, since the new owner will
// overwrite their blocks. The engine must leave the arena alone until Fenced returns true.
func (b *Book) Attach(name string) (Caller, error) {
	switch {
	case b.closing:
		return 0, ErrShutdown
	case b.unfenced:
		return 0, errUnfenced
	case b.engine != nil:
		return 0, fmt.Errorf("%w: %s is attached, and a host has one engine at a time", ErrConflict, b.engine.name)
	}
	b.evict(b.anyone, Failf(Cancelled, "%s has attached, and taken over the arena", name))
	b.engine = newAccount(Caller(b.clock.NewID()), name)
	return b.engine.caller, nil
}

// Vacate ends the live requests of callers that have not attached, since the arena is about to be
// given to another such caller. The new one must leave the arena alone until Fenced returns true.
func (b *Book) Vacate() {
	b.evict(b.anyone, Failf(Cancelled, "another engine has mapped the arena"))
}

// Detach ends an attached engine's requests, and drops their events.
func (b *Book) Detach(c Caller) {
	if a := b.engine; a != nil && a.caller == c {
		b.engine = nil
		b.evict(a, Failf(Cancelled, "%s, which made the request, has gone", a.name))
	}
}

// Attached returns the attached engine's name, or "".
func (b *Book) Attached() string {
	if b.engine == nil {
		return ""
	}
	return b.engine.name
}

func (b *Book) evict(a *Account, f Failure) {
	for _, r := range Sorted(a.ids) {
		if !r.ended && r.eviction == 0 {
			if r.abort(f); !r.ended { // it is a pull, and a plugin is still writing for it
				r.eviction = b.clock.NewID()
				b.evicted[r.eviction] = r
			}
		}
	}
}

// Fenced reports whether all requests from before the last Attach or Vacate have ended. It returns
// an error if a plugin could not be killed, and so may write to the arena at any time.
func (b *Book) Fenced() (bool, error) {
	if b.unfenced {
		return false, errUnfenced
	}
	return len(b.evicted) == 0, nil
}

// Events returns a caller's unacknowledged events, oldest first. The result is valid until the next
// input.
func (b *Book) Events(c Caller) ([]Event, error) {
	a, err := b.Account(c)
	if err != nil {
		return nil, err
	}
	return a.events, nil
}

// Acknowledge forgets a caller's events up to seq, which frees their ids.
func (b *Book) Acknowledge(c Caller, seq uint64) error {
	a, err := b.Account(c)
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
