package host

import (
	"context"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

// step gives the ledger one input, at the present time. Whichever goroutine has the input runs the
// step itself, so a message costs no hand-over to a loop. A closed host's time stands still.
func (h *Host) step(input func(*ledger.Ledger)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		input(h.ledger)
		return
	}
	now := time.Since(h.opened)
	h.ledger.Advance(now)
	input(h.ledger)
	// An alarm that rings early does no harm, so it is only ever moved forward.
	if at, ok := h.ledger.NextDeadline(); ok && (h.alarmAt == 0 || at < h.alarmAt) {
		h.alarmAt = at
		h.alarm.Reset(at - now)
	}
}

func (h *Host) ring() {
	h.step(func(*ledger.Ledger) { h.alarmAt = 0 })
}

// call is step for an input that may be refused.
func (h *Host) call(input func(*ledger.Ledger) error) (err error) {
	h.step(func(l *ledger.Ledger) { err = input(l) })
	return err
}

// await tries done now and after each event, until it returns true.
func (h *Host) await(ctx context.Context, done func(*ledger.Ledger) bool) error {
	for {
		var woken <-chan struct{}
		err := h.call(func(l *ledger.Ledger) error {
			switch {
			case done(l):
			case h.drained:
				return ErrShutdown
			default:
				woken = h.world.nextEvent()
			}
			return nil
		})
		if woken == nil {
			return err
		}
		select {
		case <-woken:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
