package nixl

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
)

// cancelGrace is how long a cancelled read waits for its window to land. A live
// peer needs milliseconds, and the host fences the plugin after a second.
const cancelGrace = 750 * time.Millisecond

var windows = sync.Pool{New: func() any { return new(window) }}

// read reads one window of segments at a time.
func (p *peer) read(ctx context.Context, plan sdk.Plan) error {
	if plan.SrcRegion() >= len(p.regions) {
		return fmt.Errorf("the peer's address has no region %d", plan.SrcRegion())
	}
	w := windows.Get().(*window)
	defer windows.Put(w)
	w.peer, w.segments = p, w.segments[:0]
	defer func() { w.peer = nil }()

	for s := range plan.Segments() {
		if w.segments = append(w.segments, s); len(w.segments) == p.t.options.Window {
			if err := p.readWindow(ctx, w, plan); err != nil {
				return err
			}
			w.segments = w.segments[:0]
		}
	}
	if len(w.segments) == 0 {
		return nil
	}
	return p.readWindow(ctx, w, plan)
}

func (p *peer) readWindow(ctx context.Context, w *window, plan sdk.Plan) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	p.mu.RLock()
	w.sort(p.regions[plan.SrcRegion()], p.t.self.Regions[plan.DstRegion()])
	err := w.post()
	p.mu.RUnlock()
	if err == nil {
		err = w.wait(ctx, p.t.cancelGrace)
	}
	posted := w.release()
	if err != nil {
		return p.classify(err, posted)
	}
	p.prepareIfDue(ctx, w)
	return nil
}

// classify says what an error means for the host. NIXL reports a failure
// without waiting for the rest of the transfer, so once anything was posted,
// bytes may still land unless something shows that they cannot.
func (p *peer) classify(err error, posted bool) error {
	p.failed.Store(true)
	stopped := !posted
	if p.disconnected() {
		stopped = stopped || !errors.Is(err, errAbandoned) && p.t.disconnectStops()
		err = fmt.Errorf("%w: NIXL lost its connection: %w", sdk.ErrPeerGone, err)
	} else if !errors.Is(err, errAbandoned) {
		err = p.t.explain(err)
	}
	if !stopped {
		return fmt.Errorf("%w: %w", sdk.ErrNotStopped, err)
	}
	return err
}

// disconnectStops reports whether a disconnect means that no more bytes from that peer can land.
//
// That is so where UCX stores the bytes itself. It fails an endpoint and stops receiving for it in one step, under
// its worker's lock. We take that lock afterwards, when we release the transfer and the metadata. It is not so for
// a device, which drains its queues in its own time.
func (t *transport) disconnectStops() bool {
	routes := t.ucx.seenRoutes()
	return t.oneWorker && len(routes) > 0 &&
		!slices.ContainsFunc(routes, func(r route) bool { return !isCopied(r.transport) })
}
