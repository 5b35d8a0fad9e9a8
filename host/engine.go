package host

import (
	"cmp"
	"context"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// Attach is for a program that keeps a host alive while engines come and go, as the sidecar does. It
// gives the arena to one engine, and returns a view of h through which that engine makes its calls.
// The view has its own ids, and its own events, numbered from 1. All else is h's.
//
// Attach cancels every request that is live, and returns when none of them can write any more. Only
// then may the engine touch the arena. It returns ErrConflict while another engine is attached, whose
// name is in the error, and after a pull has ended as CodeUnfenced.
//
// Call detach when the engine has gone. That cancels its requests and drops their events, and the
// view's calls are then refused with ErrConflict.
func (h *Host) Attach(ctx context.Context, name string) (engine *Host, detach func(), err error) {
	view := *h
	if name = safelog.Text(name); name == "" {
		name = "an engine"
	}
	h.driver.Step(func(l *ledger.Ledger) { view.caller, err = l.Book.Attach(name) })
	if err != nil {
		return nil, nil, err
	}
	detach = func() { h.driver.Detach(view.caller) }
	if err = h.awaitFence(ctx); err != nil {
		detach()
		return nil, nil, err
	}
	return &view, detach, nil
}

// Vacate is for a program that is about to give the arena to an engine that may not attach. It cancels
// every live request but an attached engine's, and returns when neither those nor the requests of an
// engine that has gone can write any more. It returns ErrConflict after a pull has ended as CodeUnfenced.
func (h *Host) Vacate(ctx context.Context) error {
	h.driver.Step(func(l *ledger.Ledger) { l.Book.Vacate() })
	return h.awaitFence(ctx)
}

func (h *Host) awaitFence(ctx context.Context) (err error) {
	waitErr := h.driver.Await(ctx, func(l *ledger.Ledger) (fenced bool) {
		fenced, err = l.Book.Fenced()
		return fenced || err != nil
	})
	return cmp.Or(err, waitErr)
}
