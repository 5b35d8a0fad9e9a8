package ledger

import (
	"errors"
	"fmt"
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

// An Event reports how a request ended. Its first fields are those of host.Event.
type Event struct {
	Seq           uint64
	ID, Op        string
	Code, Cause   string
	Transport     string
	Bytes         int
	InvalidBlocks []int

	// For a pull that was read: the time from the call to its first read, and from then to its end.
	Queued, Transfer time.Duration
}

// A failure is why a request did not end ok. The zero value is none.
type failure struct{ code, cause string }

func failf(code, format string, args ...any) failure {
	return failure{code, fmt.Sprintf(format, args...)}
}

// A request is what offers and pulls have in common.
type request struct {
	id       string
	count    *int     // the counter in Ledger.live that includes it
	reserved []uint32 // its blocks
	deadline timer
	ended    bool

	// One of these is set until it ends.
	offer *offer
	pull  *pull
}

// admit returns nil if a new request may have this id.
func (l *Ledger) admit(id string) error {
	switch {
	case l.draining:
		return ErrShutdown
	case l.ids[id] != nil:
		return fmt.Errorf("%w: the id %q is live until its event is acknowledged", ErrConflict, id)
	case len(l.ids) >= MaxLive:
		return fmt.Errorf("%w: %d ids are live, of which %d only wait for their events to be acknowledged", ErrBusy, len(l.ids), len(l.events))
	}
	return nil
}

func (l *Ledger) begin(r *request, count *int) {
	l.ids[r.id], r.count = r, count
	*count++
}

// end is the only way in which a request ends. Nothing may be writing its blocks.
func (l *Ledger) end(r *request, e Event) {
	if r.ended {
		return
	}
	l.stopTimer(&r.deadline)
	*r.count--
	if e.Code != Unfenced { // unfenced blocks stay reserved, since a plugin may still write to them
		l.blocks.release(r.reserved)
	}
	*r = request{id: r.id, ended: true}

	l.lastSeq++
	e.Seq, e.ID = l.lastSeq, r.id
	l.events = append(l.events, e)
	l.io.Ended(e)
}

// Cancel fails a request, if it is live.
func (l *Ledger) Cancel(id string) {
	if r := l.ids[id]; r != nil {
		l.abort(r, failure{Cancelled, "the engine cancelled it"})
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

// Events returns the oldest unacknowledged events, up to most. The result is valid until the next
// input.
func (l *Ledger) Events(most int) []Event { return l.events[:min(most, len(l.events))] }

// Acknowledge forgets the events up to seq, which frees their ids.
func (l *Ledger) Acknowledge(seq uint64) error {
	if seq > l.lastSeq {
		return fmt.Errorf("%w: event %d has not been issued; the last is %d", ErrInvalid, seq, l.lastSeq)
	}
	for len(l.events) > 0 && l.events[0].Seq <= seq {
		delete(l.ids, l.events[0].ID)
		l.events[0], l.events = Event{}, l.events[1:]
	}
	return nil
}
