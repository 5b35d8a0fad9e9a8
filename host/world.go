package host

import (
	"context"
	"errors"
	"runtime"
	"sync"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/peerlink"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A world joins the ledger to real sockets and processes. The ledger calls it under the host's
// lock, which also guards its fields.
type world struct {
	host     *Host
	geometry *layout.Geometry
	trust    *peerlink.Trust

	links      map[uint64]*peerlink.Link
	clients    map[uint64]*peerlink.Client
	lastClient uint64
	transports []*transport
	sums       map[uint64]context.CancelFunc // by job
	woken      chan struct{}                 // closed at the next event, if anyone waits for it

	logs *logQueue
	log  *safelog.Limiter

	ctx     context.Context // ends when the host closes
	cancel  context.CancelFunc
	running sync.WaitGroup
	summing chan struct{} // one slot for each checksum that may run
}

func newWorld(h *Host, g *layout.Geometry, trust *peerlink.Trust, logger hclog.Logger) *world {
	w := &world{
		host: h, geometry: g, trust: trust,
		links: map[uint64]*peerlink.Link{}, clients: map[uint64]*peerlink.Client{},
		sums:    map[uint64]context.CancelFunc{},
		logs:    newLogQueue(),
		summing: make(chan struct{}, min(runtime.GOMAXPROCS(0), 4)),
	}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	w.log = w.logs.limiter(logger)
	return w
}

// stop ends the plugins and waits for every goroutine. The links have been closed.
func (w *world) stop() (err error) {
	w.cancel()
	w.running.Wait()
	for _, t := range w.transports {
		err = errors.Join(err, t.stopErr)
	}
	w.logs.close()
	return err
}

// Links to producers.

func (w *world) Connect(id uint64, address string) {
	if w.host.closed {
		return
	}
	link := peerlink.NewLink()
	w.links[id] = link
	w.running.Go(func() {
		err := link.Run(w.trust, address, func(m *peerpb.Reply) {
			w.host.step(func(l *ledger.Ledger) { l.LinkReply(id, m) })
		})
		code := ledger.PeerLost
		if errors.Is(err, peerlink.ErrUnauthorized) {
			code = ledger.Unauthorized
		}
		w.host.step(func(l *ledger.Ledger) {
			delete(w.links, id)
			l.LinkDown(id, code, err.Error())
		})
	})
}

func (w *world) Send(id uint64, m *peerpb.Request) {
	if link := w.links[id]; link != nil {
		link.Send(m)
	}
}

func (w *world) Disconnect(id uint64) {
	if link := w.links[id]; link != nil {
		delete(w.links, id)
		link.Close()
	}
}

func (w *world) closeLinks() {
	for id := range w.links {
		w.Disconnect(id)
	}
}

// Links from consumers.

func (w *world) Arrived(c *peerlink.Client) {
	w.host.step(func(l *ledger.Ledger) {
		w.lastClient++
		c.ID, w.clients[w.lastClient] = w.lastClient, c
		l.ClientArrived(c.ID)
	})
}

func (w *world) Request(c *peerlink.Client, m *peerpb.Request) {
	w.host.step(func(l *ledger.Ledger) { l.ClientRequest(c.ID, m) })
}

func (w *world) Gone(c *peerlink.Client) {
	w.host.step(func(l *ledger.Ledger) {
		delete(w.clients, c.ID)
		l.ClientGone(c.ID)
	})
}

func (w *world) Reply(id uint64, m *peerpb.Reply) {
	if c := w.clients[id]; c != nil {
		c.Reply(m)
	}
}

func (w *world) Dismiss(id uint64) {
	if c := w.clients[id]; c != nil {
		c.Dismiss()
	}
}

func (w *world) Checksum(job uint64, t layout.Table, span layout.Span, heads layout.Heads) {
	ctx, cancel := context.WithCancel(w.ctx)
	w.sums[job] = cancel
	w.running.Go(func() {
		select {
		case w.summing <- struct{}{}:
		case <-ctx.Done():
			return
		}
		crc, err := w.geometry.Checksum(ctx, w.host.arena.Data, t, span, heads)
		<-w.summing
		if err == nil {
			w.host.step(func(l *ledger.Ledger) {
				w.DropChecksum(job)
				l.Summed(job, crc)
			})
		}
	})
}

func (w *world) DropChecksum(job uint64) {
	if cancel := w.sums[job]; cancel != nil {
		delete(w.sums, job)
		cancel()
	}
}

// Events, metrics and the log.

func (w *world) Ended(e ledger.Event) {
	w.host.metrics.Ended(e)
	w.wake()
	if e.Code == "" {
		return
	}
	level := hclog.Warn
	switch e.Code {
	case ledger.Cancelled, ledger.Abandoned:
		level = hclog.Debug
	case ledger.Unfenced, ledger.Corrupt:
		level = hclog.Error
	}
	// The code is in the message so that a flood of one failure does not hide another.
	w.log.Log(level, e.Op+" failed: "+e.Code, "id", safelog.Text(e.ID), "cause", e.Cause)
}

func (w *world) Late() { w.host.metrics.Late.Inc() }

func (w *world) FellBack(address, transport, why string) {
	w.host.metrics.Fallbacks.WithLabelValues(transport).Inc()
	w.log.Log(hclog.Warn, "falling back to another transport", "peer", address, "transport", transport, "reason", why)
}

func (w *world) nextEvent() <-chan struct{} {
	if w.woken == nil {
		w.woken = make(chan struct{})
	}
	return w.woken
}

func (w *world) wake() {
	if w.woken != nil {
		close(w.woken)
		w.woken = nil
	}
}
