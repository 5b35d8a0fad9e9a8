package nixl

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
	"github.com/kvhaul/kvhaul/sdk"
)

// A peer is a remote agent whose metadata is loaded. NIXL knows agents by name
// alone, so all connections to one address share one peer.
type peer struct {
	t         *transport
	name      string
	regions   []region
	conns     int // guarded by t.mu
	firstRead atomic.Pointer[time.Time]
	failed    atomic.Bool // a dial or a read has failed

	// mu is held for reading from the making of a transfer until it is posted. Transfers and lists point into the
	// peer's metadata. A dial holds mu for writing while it replaces that metadata, which it does if NIXL has
	// dropped the peer.
	mu       sync.RWMutex
	replaced bool // such a dial has replaced this peer's metadata
	grid     *grid

	demand demand
}

// maxFailedLoads bounds what UCX leaks when it is refused by a dead peer.
const maxFailedLoads = 256

var errReplaced = errors.New("the connection was lost")

// Dial loads the peer's metadata and reads one byte. NIXL connects lazily, so
// only a read shows whether the peer can be reached, and by which route.
func (t *transport) Dial(ctx context.Context, encoded []byte) (sdk.Conn, error) {
	addr, err := parseAddress(encoded)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", sdk.ErrUnreachable, err)
	}
	if addr.Backend != t.options.Backend {
		return nil, fmt.Errorf("%w: its NIXL backend is %s, and ours is %s", sdk.ErrUnreachable, addr.Backend, t.options.Backend)
	}
	p, err := t.connect(ctx, addr)
	if err != nil {
		return nil, err
	}
	return &conn{t: t, addr: addr, probing: make(chan struct{}, 1), peer: p, lastRead: time.Now()}, nil
}

// connect returns the peer at addr once it has answered, with one more connection counted.
func (t *transport) connect(ctx context.Context, addr address) (*peer, error) {
	p, err := t.join(addr)
	if err != nil {
		return nil, t.explain(err) // NIXL gives no reason, so the failure may be temporary
	}
	if err = p.probe(ctx); err != nil {
		p.failed.Store(true)
	} else {
		p.firstRead.CompareAndSwap(nil, new(time.Now()))
		err = t.checkRoutes()
	}
	if err != nil {
		t.leave(p)
		return nil, err
	}
	return p, nil
}

// join returns the peer at addr with one more connection counted.
func (t *transport) join(addr address) (*peer, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.peers[addr.Agent]
	if p != nil && !t.reader.HasPeer(p.name) {
		p.mu.Lock()
		p.replaced = true
		p.mu.Unlock()
		delete(t.peers, p.name)
		p = nil
	}
	if p == nil {
		if err := t.loadMetadata(addr); err != nil {
			return nil, err
		}
		p = &peer{t: t, name: addr.Agent, regions: addr.Regions}
		t.peers[p.name] = p
	}
	p.conns++
	return p, nil
}

func (t *transport) loadMetadata(addr address) error {
	if t.options.loadsOnce() {
		if err := t.checkCanLoad(addr.Agent); err != nil {
			return err
		}
	}
	if _, err := t.reader.AddPeer(addr.Metadata); err != nil {
		t.reader.RemovePeer(addr.Agent) // NIXL keeps the part that it got through
		if t.failedLoads++; t.failedLoads == maxFailedLoads {
			t.spent.Store(new(fmt.Errorf("%d dials have failed, and UCX may have kept a socket for each", maxFailedLoads)))
		}
		return err
	}
	if t.options.loadsOnce() {
		t.loaded[addr.Agent] = true
	}
	return nil
}

// leave undoes join. The last connection takes the lists with it.
func (t *transport) leave(p *peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.conns--; p.conns == 0 {
		p.setGrid(nil)
		t.unloadIfDue(p)
	}
}

// settleTime is how long a peer that works stays loaded at least. UCX goes on connecting its other
// lanes after the first read, and loses a socket if the endpoint is closed meanwhile.
const settleTime = time.Second

func (p *peer) settled() bool {
	at := p.firstRead.Load()
	return at == nil || time.Since(*at) >= settleTime
}

// unloadIfDue unloads a peer that nobody uses, if it can be loaded again. The caller holds t.mu.
func (t *transport) unloadIfDue(p *peer) {
	if p.conns == 0 && t.peers[p.name] == p && !t.options.loadsOnce() && (p.failed.Load() || p.settled()) {
		delete(t.peers, p.name)
		t.reader.RemovePeer(p.name)
	}
}

func (p *peer) probe(ctx context.Context) error {
	w := window{peer: p}
	w.local = []capi.Span{{Addr: p.t.scratch.Addr, Len: 1}}
	w.remote = []capi.Span{p.regions[0].span(0, 1)}
	p.mu.RLock()
	err := w.post()
	p.mu.RUnlock()
	if err == nil {
		err = w.wait(ctx, 0)
	}
	w.release()
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case p.disconnected():
		return fmt.Errorf("%w: NIXL could not connect: %w", sdk.ErrPeerGone, p.t.explain(err))
	}
	return fmt.Errorf("its first read: %w", p.t.explain(err))
}

// disconnected reports whether NIXL has lost its connection to the peer.
func (p *peer) disconnected() bool {
	if !p.t.reader.HasPeer(p.name) {
		return true
	}
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.replaced
}

// checkRoutes enforces require_rdma. It also fails if UCX has logged no route.
func (t *transport) checkRoutes() error {
	t.readLog()
	if !t.options.RequireRDMA {
		return nil
	}
	routes := t.ucx.seenRoutes()
	if len(routes) == 0 {
		return fmt.Errorf("%w: require_rdma is set, and UCX did not say what carries its reads", sdk.ErrUnreachable)
	}
	if others := slices.DeleteFunc(routes, route.isRDMA); len(others) > 0 {
		return fmt.Errorf("%w: require_rdma is set, and UCX reads over %s", sdk.ErrUnreachable, describeRoutes(others))
	}
	return nil
}
