package ledger

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// The failure codes. Package host exports and documents each as a host.Code, in event.go.
const (
	Cancelled      = "cancelled"
	Shutdown       = "shutdown"
	Timeout        = "timeout"
	Stalled        = "stalled"
	PluginCrashed  = "plugin_crashed"
	PeerLost       = "peer_lost"
	Incompatible   = "incompatible"
	Unauthorized   = "unauthorized"
	NoTransport    = "no_transport"
	LeaseExpired   = "lease_expired"
	Abandoned      = "abandoned"
	Corrupt        = "corrupt"
	TransportError = "transport_error"
	Unfenced       = "unfenced"
)

// The reasons for which a call is refused, which package host documents.
var (
	ErrInvalid  = errors.New("invalid request")
	ErrConflict = errors.New("conflict")
	ErrBusy     = errors.New("the host is busy")
	ErrShutdown = errors.New("the host is shutting down")
)

type drainedError struct{}

func (drainedError) Error() string {
	return "the host is drained, and takes no new request until that is undone"
}
func (drainedError) Unwrap() error { return ErrShutdown }

// Codes lists the failures that an offer or a pull can have.
func Codes(op string) []string {
	if op == "offer" {
		return []string{Cancelled, Shutdown, LeaseExpired, Abandoned, Corrupt}
	}
	return []string{
		Cancelled, Shutdown, Timeout, Stalled, PluginCrashed, PeerLost, Incompatible, Unauthorized, NoTransport,
		LeaseExpired, Corrupt, TransportError, Unfenced,
	}
}

// An Event reports how a request ended. Its first fields are those of host.Event.
type Event struct {
	Seq         uint64
	ID, Op      string
	Code, Cause string
	Transport   string
	Bytes       int
	// Invalid has the blocks that a failed pull was to write, for each of its extents.
	Invalid []InvalidBlocks

	Peers []string // a pull's
	Times Times
	// Served is what an offer's consumers have confirmed, however it ended.
	Served int
}

// Times is host.Times.
type Times struct{ Wait, Read, Confirm, Total time.Duration }

// InvalidBlocks are the blocks of one Extent, whose Group it repeats.
type InvalidBlocks struct {
	Group  string
	Blocks []uint32
}

// Blocks counts the invalid blocks.
func (e *Event) Blocks() (n int) {
	for _, group := range e.Invalid {
		n += len(group.Blocks)
	}
	return n
}

// A failure is why a request did not end ok. The zero value is none.
type failure struct{ code, cause string }

func failf(code, format string, args ...any) failure {
	return failure{code, fmt.Sprintf(format, args...)}
}

// A request is what offers and pulls have in common.
type request struct {
	id       string
	account  *account
	count    *int // the counter in Ledger.live that includes it
	began    time.Duration
	tables   tables
	deadline timer
	evicted  bool // it is in Ledger.evicted
	ended    bool

	// One of these is set until it ends.
	offer *offer
	pull  *pull
}

// begin makes a request live, with its blocks. A hold begins a second time, as a pull.
func (l *Ledger) begin(r *request, count *int, all tables) {
	if r.count == nil {
		r.began = l.now
	}
	r.account.ids[r.id], r.count, r.tables = r, count, all
	*count++
	l.reserve(r, all)
}

// reserve gives a request blocks, which its tables must list by the time it ends.
func (l *Ledger) reserve(r *request, all tables) {
	r.account.blocks += all.size()
	for i := range all {
		l.blocks[i].reserve(all[i].reserved, r.pull != nil)
	}
}

// end is the only way in which a request ends. Nothing may be writing its blocks.
func (l *Ledger) end(r *request, e Event) {
	if r.ended {
		return
	}
	l.stopTimer(&r.deadline)
	*r.count--
	if r.evicted {
		l.evicted = slices.DeleteFunc(l.evicted, func(other *request) bool { return other == r })
	}
	if e.Code == Unfenced { // its blocks stay reserved, since a plugin may still write to them
		l.unfenced = true
	} else {
		for i := range r.tables {
			l.blocks[i].release(r.tables[i].reserved)
		}
	}
	a := r.account
	a.blocks += e.Blocks() - r.tables.size()
	*r = request{id: r.id, ended: true}

	a.lastSeq++
	e.Seq, e.ID = a.lastSeq, r.id
	a.events = append(a.events, e)
	l.io.Ended(e)
}

// Cancel fails a caller's request, if it is live. Anyone may also cancel the attached engine's.
func (l *Ledger) Cancel(c Caller, id string) {
	a, err := l.account(c)
	if err != nil {
		return
	}
	r, cause := a.ids[id], "the engine cancelled it"
	if r == nil && l.engine != nil {
		r, cause = l.engine.ids[id], "a caller other than the attached engine cancelled it"
	}
	if r != nil {
		l.abort(r, failure{Cancelled, cause})
	}
}

func (l *Ledger) abort(r *request, f failure) {
	switch {
	case r.offer != nil:
		l.endOffer(r.offer, f)
	case r.pull != nil:
		l.fail(r.pull, f)
	}
}
