package host

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// An Event is the one ending of a request. It gives the request's blocks back to the engine,
// unless its code is CodeUnfenced.
type Event struct {
	// Seq numbers a host's events from 1.
	Seq uint64
	ID  string
	// Op is "offer", "pull" or "watch". A hold ends as a pull.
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
	// InvalidGroups is set instead of InvalidBlocks if the pull named groups, and has an entry for each of them.
	InvalidGroups map[string][]int

	// Peers are the addresses of a pull's producers, and Times says where its time went.
	Peers []string
	Times Times

	// Note is what the other side's engine has said in its offer, hold or pull.
	Note string
}

// Times divides the time from a pull's call to its event. For a hold that no pull followed, it is all Wait.
type Times struct {
	// Wait is until the first read: for the claims, a plugin, a connection and the pull's turn.
	Wait time.Duration
	// Read is from then until the last read has stopped.
	Read time.Duration
	// Confirm is the rest: the checksums, and the producers' answers.
	Confirm time.Duration
	Total   time.Duration
}

// OK reports whether the request succeeded.
func (e Event) OK() bool { return e.Code == "" }

// A Code says why a request failed. More may be added: treat an unknown one as any other failure.
type Code string

// The failure codes.
const (
	CodeCancelled      Code = core.Cancelled      // the engine cancelled it
	CodeShutdown       Code = core.Shutdown       // the host is closing
	CodeTimeout        Code = core.Timeout        // its deadline passed
	CodeStalled        Code = core.Stalled        // nothing came from the peer for the stall time
	CodePluginCrashed  Code = core.PluginCrashed  // our plugin died, or was killed as unresponsive
	CodePeerLost       Code = core.PeerLost       // the peer or its plugin is unreachable, gone or restarted
	CodeIncompatible   Code = core.Incompatible   // the caches differ, or the tickets or tokens fall short
	CodeUnauthorized   Code = core.Unauthorized   // the secrets differ, or the address is not allowed
	CodeNoTransport    Code = core.NoTransport    // no transport in common connects
	CodeLeaseExpired   Code = core.LeaseExpired   // the lease ran out, or is not there
	CodeAbandoned      Code = core.Abandoned      // an offer's reader gave up
	CodeCorrupt        Code = core.Corrupt        // the checksums differ
	CodeTransportError Code = core.TransportError // any other error of the backend
	CodeUnfenced       Code = core.Unfenced       // the plugin could not be killed: never reuse these blocks
	CodeBusy           Code = core.Busy           // too many claims wait for their offers at the producer
)

// Next waits for the next event and acknowledges it, which frees its id. Each event goes to one
// caller. When the host has been drained and no event is left, it returns ErrShutdown.
func (h *Host) Next(ctx context.Context) (event Event, err error) {
	err = h.awaitEvents(ctx, func(l *ledger.Ledger, events []core.Event) {
		event = publicEvent(events[0])
		_ = l.Book.Acknowledge(h.caller, event.Seq) // it has just been issued
	})
	return event, err
}

// One call of Events returns at most maxEvents, and stops before their JSON could pass maxPageBytes.
const (
	maxEvents    = 4096
	maxPageBytes = 8 << 20
)

// Events is like Next, for a caller that may lose an answer, as over a network. It acknowledges the events
// numbered up to after, then waits for later ones. Those are returned again until they are acknowledged. A ctx
// that has ended only prevents the wait. If very many events are waiting, it returns the oldest.
func (h *Host) Events(ctx context.Context, after uint64) (page []Event, err error) {
	h.driver.Step(func(l *ledger.Ledger) { err = l.Book.Acknowledge(h.caller, after) })
	if err != nil {
		return nil, err
	}
	err = h.awaitEvents(ctx, func(_ *ledger.Ledger, events []core.Event) {
		bytes := 0
		for i, e := range events[:min(len(events), maxEvents)] {
			// A byte of text takes up to 6 in JSON, and a block number with its comma up to 11.
			for _, peer := range e.Peers {
				bytes += len(peer) + 3
			}
			if bytes += 384 + 6*(len(e.ID)+len(e.Cause)+len(e.Note)) + 80*len(e.Invalid) + 11*e.Blocks(); i > 0 && bytes > maxPageBytes {
				break
			}
			page = append(page, publicEvent(e))
		}
	})
	return page, err
}

// awaitEvents calls take, under the driver's lock, once the caller has unacknowledged events.
func (h *Host) awaitEvents(ctx context.Context, take func(*ledger.Ledger, []core.Event)) (err error) {
	waitErr := h.driver.Await(ctx, func(l *ledger.Ledger) bool {
		var events []core.Event
		if events, err = l.Book.Events(h.caller); len(events) > 0 {
			take(l, events)
		}
		return len(events) > 0 || err != nil
	})
	return cmp.Or(err, waitErr)
}

func publicEvent(e core.Event) Event {
	out := Event{Seq: e.Seq, ID: e.ID, Op: e.Op, Code: Code(e.Code), Cause: e.Cause, Transport: e.Transport, Bytes: e.Bytes, Note: e.Note}
	out.Peers, out.Times = slices.Clone(e.Peers), Times(e.Times)
	for _, invalid := range e.Invalid {
		blocks := make([]int, len(invalid.Blocks))
		for i, b := range invalid.Blocks {
			blocks[i] = int(b)
		}
		if invalid.Group == "" {
			out.InvalidBlocks = blocks
			continue
		}
		if out.InvalidGroups == nil {
			out.InvalidGroups = map[string][]int{}
		}
		out.InvalidGroups[invalid.Group] = blocks
	}
	return out
}
