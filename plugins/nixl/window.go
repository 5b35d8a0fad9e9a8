package nixl

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
	"github.com/kvhaul/kvhaul/sdk"
)

// The pause between polls of a transfer grows with its age, within these bounds.
const (
	minPause = 20 * time.Microsecond
	maxPause = 2 * time.Millisecond
)

var errAbandoned = errors.New("NIXL cannot cancel a transfer, and it has not finished")

// A window is the segments that one Read has in flight, as up to two transfers:
// one by index for those that lie on the peer's grid, and one by address for the rest.
type window struct {
	peer     *peer
	segments []sdk.Segment

	to, from      []int32
	local, remote []capi.Span
	offGrid       []sdk.Segment // those that go by address, and that a grid with another cell size might serve

	transfers []*capi.Transfer // all that were posted
	pending   []*capi.Transfer // those not seen to finish
}

// sort divides the segments between the two transfers. The caller holds the peer's lock.
func (w *window) sort(src, dst region) {
	w.to, w.from, w.local, w.remote, w.offGrid = w.to[:0], w.from[:0], w.local[:0], w.remote[:0], w.offGrid[:0]
	// Grids cover the first region of each side, which holds the cache.
	griddable := src == w.peer.regions[0] && dst == w.peer.t.self.Regions[0]
	g := w.peer.grid
	for _, s := range w.segments {
		var to, from, cells int
		if griddable && g != nil {
			to, from, cells = g.locate(s)
		}
		if cells > 0 && cells <= maxCellsPerSegment {
			for i := range cells {
				w.to, w.from = append(w.to, int32(to+i)), append(w.from, int32(from+i))
			}
			continue
		}
		w.local, w.remote = append(w.local, dst.span(s.Dst, s.Len)), append(w.remote, src.span(s.Src, s.Len))
		if griddable && cells == 0 {
			w.offGrid = append(w.offGrid, s)
		}
	}
}

// post starts the transfers. The caller holds the peer's lock.
func (w *window) post() error {
	p := w.peer
	if p.replaced {
		return errReplaced
	}
	if len(w.to) > 0 {
		if err := w.start(p.t.reader.NewPreparedRead(p.grid.local, w.to, p.grid.remote, w.from)); err != nil {
			return err
		}
	}
	if len(w.local) > 0 {
		return w.start(p.t.reader.NewRead(p.name, w.local, w.remote))
	}
	return nil
}

func (w *window) start(transfer *capi.Transfer, err error) error {
	if err != nil {
		return err
	}
	w.transfers = append(w.transfers, transfer)
	done, err := w.peer.t.drive(transfer.Post)
	if !done {
		w.pending = append(w.pending, transfer)
	}
	return err
}

// wait polls until the transfers have finished, or one has failed, or ctx has
// been over for the time of grace. NIXL has no call that blocks.
func (w *window) wait(ctx context.Context, grace time.Duration) error {
	start := time.Now()
	var giveUp time.Time
	for len(w.pending) > 0 {
		done, err := w.peer.t.drive(w.pending[0].Poll)
		if err != nil {
			return err
		}
		if done {
			w.pending = w.pending[1:]
			continue
		}
		now := time.Now()
		if ctx.Err() != nil {
			if giveUp.IsZero() {
				giveUp = now.Add(grace)
			}
			if !now.Before(giveUp) {
				return fmt.Errorf("%w: %w", ctx.Err(), errAbandoned)
			}
		}
		pause(min(max(now.Sub(start)/8, minPause), maxPause))
	}
	return nil
}

// drive makes a call in which UCX's worker moves data. Such a call may close a dead peer's endpoint while another
// call is posting to it, so they must not overlap. With a single worker they would take turns anyway, on a spin
// lock, so our lock costs nothing.
func (t *transport) drive(call func() (done bool, err error)) (done bool, err error) {
	if t.oneWorker {
		t.driving.Lock()
		defer t.driving.Unlock()
	}
	return call()
}

// pause sleeps for about d. time.Sleep would round it up to a millisecond in an
// otherwise idle process, which is longer than most windows take.
func pause(d time.Duration) {
	spec := unix.NsecToTimespec(d.Nanoseconds())
	_ = unix.Nanosleep(&spec, nil) // a signal only makes it shorter
}

// release frees the transfers and reports whether there were any.
func (w *window) release() (posted bool) {
	for _, transfer := range w.transfers {
		_, _ = w.peer.t.drive(func() (bool, error) { transfer.Release(); return true, nil })
	}
	posted = len(w.transfers) > 0
	w.transfers, w.pending = nil, nil
	return posted
}
