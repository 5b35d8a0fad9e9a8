package nixl

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
	"github.com/kvhaul/kvhaul/sdk"
)

// A peer is a remote agent whose metadata is loaded. NIXL knows agents by name
// alone, so all connections to one address share one peer.
type peer struct {
	t       *transport
	name    string
	regions []region
	conns   int // guarded by t.mu

	// mu is held for reading from the making of a transfer until it is posted.
	// Transfers and lists point into the metadata, so it keeps them apart from a
	// dial that loads the same name again after NIXL has dropped it.
	mu       sync.RWMutex
	replaced bool // by such a dial
	grid     *grid

	demand demand
}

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
	p, err := t.join(addr)
	if err != nil {
		return nil, t.explain(err) // NIXL gives no reason, so the failure may be temporary
	}
	if err = p.probe(ctx); err == nil {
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
	if _, err := t.reader.AddPeer(addr.Metadata); err != nil {
		t.reader.RemovePeer(addr.Agent) // NIXL keeps the part that it got through
		return err
	}
	return nil
}

// leave undoes join. The last connection takes the lists and the metadata with it.
func (t *transport) leave(p *peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.conns--; p.conns > 0 {
		return
	}
	p.setGrid(nil)
	if t.peers[p.name] == p {
		delete(t.peers, p.name)
		t.reader.RemovePeer(p.name)
	}
}

func (p *peer) Close() error {
	p.t.leave(p)
	return nil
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
