package core

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

// A Book records the live requests, the blocks that they use, and the events of those that have ended.
// Every request ends in [Book.End].
type Book struct {
	cache *layout.Geometry
	clock *Clock
	io    IO

	anyone   *Account
	engine   *Account // nil unless one is attached
	live     [kinds]int
	evicted  map[uint64]*Request // by their eviction ids: pulls that lost their engine, and whose reads have not stopped yet
	unfenced bool                // a pull has ended as Unfenced

	// Either of these makes the book refuse new requests. An operator can undo draining, but not closing.
	draining, closing bool
	aborted           bool // a closing host has stopped waiting, so it takes no more parts either

	blocks      []blockUsage // by group
	totalBlocks int
}

func newBook(cache *layout.Geometry, clock *Clock, io IO) *Book {
	b := &Book{cache: cache, clock: clock, io: io, anyone: newAccount(Anyone, ""), evicted: map[uint64]*Request{}}
	for _, g := range cache.Groups {
		b.blocks, b.totalBlocks = append(b.blocks, newBlockUsage(g)), b.totalBlocks+g.Blocks
	}
	return b
}

// A Kind is what a request is at present. A hold becomes a pull.
type Kind int

// The kinds of request.
const (
	notBegun Kind = iota
	Offer
	Hold
	Pull
	Watch
	kinds
)

// A Role is the producer's or the consumer's part of a request.
type Role interface {
	// Abort fails the request. It ends at once, or as soon as no plugin can write to its blocks.
	Abort(Failure)
	// Describe returns all but the ID and the Age.
	Describe() Description
}

// A Request is what offers and pulls have in common. Once it has ended, only its ID is left.
type Request struct {
	ID       string
	Role     Role
	Tables   Tables
	Deadline Timer

	account  *Account
	kind     Kind
	began    time.Duration
	eviction uint64 // its key in Book.evicted, or 0
	ended    bool
}

// Ended reports whether the request has its event.
func (r *Request) Ended() bool { return r.ended }

// Admit returns nil if the account may have a new request with this id and these tables. If it is a part of
// a live request, whose id is partOf, it is no new work, and a drain lets it in.
func (b *Book) Admit(a *Account, id, partOf string, tables Tables) error {
	whole := a.ids[partOf]
	switch isNew := whole == nil || whole.ended || whole.eviction != 0; {
	case b.aborted || b.closing && isNew:
		return ErrShutdown
	case b.draining && isNew:
		return drainingError{}
	case a.ids[id] != nil:
		return fmt.Errorf("%w: the id %q is live until its event is acknowledged", ErrConflict, id)
	case len(a.ids) >= MaxLive:
		return fmt.Errorf("%w: %d ids are live, of which %d only wait for their events to be acknowledged", ErrBusy, len(a.ids), len(a.events))
	}
	return b.AdmitBlocks(a, tables)
}

// maxKeptBlocks bounds the block numbers that a caller's live requests and unacknowledged events hold
// together, beyond one for each block of the cache. They take 4 bytes each.
const maxKeptBlocks = 1 << 24

// AdmitBlocks returns nil if the account has room to list the blocks of these tables too.
func (b *Book) AdmitBlocks(a *Account, tables Tables) error {
	if a.blocks+tables.size() > maxKeptBlocks+b.totalBlocks {
		return fmt.Errorf("%w: live requests and %d unacknowledged events list %d blocks", ErrBusy, len(a.events), a.blocks)
	}
	return nil
}

// Begin makes a request live and reserves its blocks. A hold begins a second time, as a pull.
func (b *Book) Begin(r *Request, kind Kind, tables Tables) {
	if r.kind == notBegun {
		r.began = b.clock.Now()
	} else {
		b.live[r.kind]--
	}
	r.account.ids[r.ID], r.kind, r.Tables = r, kind, tables
	b.live[kind]++
	b.Reserve(r, tables)
}

// Reserve gives a request more blocks. The caller must add them to r.Tables, from which End frees them.
func (b *Book) Reserve(r *Request, tables Tables) {
	r.account.blocks += tables.size()
	for i := range tables {
		b.blocks[i].reserve(tables[i].Reserved, r.kind)
	}
}

// End is the only way in which a request ends. Nothing may be writing its blocks.
func (b *Book) End(r *Request, e Event) {
	if r.ended {
		return
	}
	b.clock.Stop(&r.Deadline)
	b.live[r.kind]--
	delete(b.evicted, r.eviction)
	if e.Code == Unfenced { // its blocks stay reserved, since a plugin may still write to them
		b.unfenced = true
	} else {
		for i := range r.Tables {
			b.blocks[i].release(r.Tables[i].Reserved)
		}
	}
	a := r.account
	a.blocks += e.Blocks() - r.Tables.size()
	*r = Request{ID: r.ID, ended: true}

	a.lastSeq++
	e.Seq, e.ID = a.lastSeq, r.ID
	a.events = append(a.events, e)
	b.io.Ended(e)
}

func (r *Request) abort(f Failure) {
	if !r.ended {
		r.Role.Abort(f)
	}
}

// Cancel fails a caller's request, if it is live. Anyone may also cancel the attached engine's.
func (b *Book) Cancel(c Caller, id string) {
	a, err := b.Account(c)
	if err != nil {
		return
	}
	r, cause := a.ids[id], "the engine cancelled it"
	if r == nil && b.engine != nil {
		r, cause = b.engine.ids[id], "a caller other than the attached engine cancelled it"
	}
	if r != nil {
		r.abort(Failure{Cancelled, cause})
	}
}

// AbortAll fails every live request as Shutdown. Pulls that are being read end once that has stopped.
func (b *Book) AbortAll() {
	b.aborted = true
	for _, a := range b.accounts() {
		for _, r := range Sorted(a.ids) {
			r.abort(Failure{Shutdown, "the host is closing"})
		}
	}
}

// SetDraining makes the book refuse new requests, or take them again.
func (b *Book) SetDraining(draining bool) error {
	if b.closing && !draining {
		return ErrShutdown
	}
	b.draining = draining
	return nil
}

// Close makes the book refuse new requests for good.
func (b *Book) Close() { b.closing = true }

// Closing reports whether Close has been called.
func (b *Book) Closing() bool { return b.closing }

// Draining reports whether new requests are refused, after either SetDraining or Close.
func (b *Book) Draining() bool { return b.closing || b.draining }
