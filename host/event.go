package host

import (
	"context"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

// An Event is the one ending of a request. It gives the request's blocks back to the engine,
// unless its code is CodeUnfenced.
type Event struct {
	// Seq numbers a host's events from 1.
	Seq uint64
	ID  string
	// Op is "offer" or "pull". A hold ends as a pull.
	Op string

	// Code is empty if the request ended ok. Cause is a sentence for people.
	Code  Code
	Cause string

	// Transport names what carried a pull, with commas between them if there were several.
	Transport string
	// Bytes is what a pull that ended ok wrote.
	Bytes int
	// InvalidBlocks are the blocks that a failed pull was to write. Their contents are undefined.
	InvalidBlocks []int
}

// OK reports whether the request succeeded.
func (e Event) OK() bool { return e.Code == "" }

// A Code says why a request failed. More may be added: treat an unknown one as any other failure.
type Code string

// The failure codes.
const (
	CodeCancelled      Code = ledger.Cancelled      // the engine cancelled it
	CodeShutdown       Code = ledger.Shutdown       // the host is closing
	CodeTimeout        Code = ledger.Timeout        // its deadline passed
	CodeStalled        Code = ledger.Stalled        // nothing came from the peer for the stall time
	CodePluginCrashed  Code = ledger.PluginCrashed  // our plugin died, or was killed as unresponsive
	CodePeerLost       Code = ledger.PeerLost       // the peer or its plugin is unreachable, gone or restarted
	CodeIncompatible   Code = ledger.Incompatible   // the caches differ, or the tickets or tokens fall short
	CodeUnauthorized   Code = ledger.Unauthorized   // the secrets differ, or the address is not allowed
	CodeNoTransport    Code = ledger.NoTransport    // no transport in common connects
	CodeLeaseExpired   Code = ledger.LeaseExpired   // the lease ran out, or is not there
	CodeAbandoned      Code = ledger.Abandoned      // an offer's reader gave up
	CodeCorrupt        Code = ledger.Corrupt        // the checksums differ
	CodeTransportError Code = ledger.TransportError // any other error of the backend
	CodeUnfenced       Code = ledger.Unfenced       // the plugin could not be killed: never reuse these blocks
)

// Next waits for the next event and acknowledges it, which frees its id. Each event goes to one
// caller. When the host has been drained and no event is left, it returns ErrShutdown.
func (h *Host) Next(ctx context.Context) (event Event, err error) {
	err = h.driver.Await(ctx, func(l *ledger.Ledger) bool {
		events := l.Events(1)
		if len(events) > 0 {
			event = publicEvent(events[0])
			_ = l.Acknowledge(event.Seq) // it has just been issued
		}
		return len(events) > 0
	})
	return event, err
}

// maxEvents is how many events one call of Events returns.
const maxEvents = 4096

// Events is Next for a caller that may lose an answer. It acknowledges the events numbered up to
// after, then waits for later ones. Those come again until they are acknowledged. If ctx has ended
// it still acknowledges, and still returns the events that are there.
func (h *Host) Events(ctx context.Context, after uint64) (events []Event, err error) {
	h.driver.Step(func(l *ledger.Ledger) { err = l.Acknowledge(after) })
	if err != nil {
		return nil, err
	}
	err = h.driver.Await(ctx, func(l *ledger.Ledger) bool {
		for _, e := range l.Events(maxEvents) {
			events = append(events, publicEvent(e))
		}
		return len(events) > 0
	})
	return events, err
}

func publicEvent(e ledger.Event) Event {
	return Event{
		Seq: e.Seq, ID: e.ID, Op: e.Op, Code: Code(e.Code), Cause: e.Cause,
		Transport: e.Transport, Bytes: e.Bytes, InvalidBlocks: e.InvalidBlocks,
	}
}
