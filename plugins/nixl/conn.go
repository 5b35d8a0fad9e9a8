package nixl

import (
	"context"
	"sync"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
)

// quietTime is longer than the pauses between the reads of one pull.
const quietTime = 2 * time.Millisecond

// A conn reconnects by itself if its connection is lost while no read is running.
//
// UCX does not reconnect, and notices the loss only during a transfer. If that transfer were a read of the cache,
// the host would have to fence the plugin and fail the pull. So after a pause, a read is preceded by probes of one
// byte.
type conn struct {
	t       *transport
	addr    address
	probing chan struct{} // a lock that a read can give up waiting for; it guards peer
	peer    *peer         // nil if it was lost, and has not been reached since

	mu       sync.Mutex
	reads    int
	lastRead time.Time
}

func (c *conn) Read(ctx context.Context, plan sdk.Plan) error {
	p, err := c.begin(ctx)
	if err != nil {
		return err
	}
	defer c.count(-1)
	return p.read(ctx, plan)
}

// begin returns a peer that has just worked, and counts a read.
func (c *conn) begin(ctx context.Context) (*peer, error) {
	select {
	case c.probing <- struct{}{}:
		defer func() { <-c.probing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c.peer != nil && c.quiet() && !c.peer.answers(ctx) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		c.peer.failed.Store(true)
		c.t.leave(c.peer)
		c.peer = nil
	}
	if c.peer == nil {
		p, err := c.t.connect(ctx, c.addr)
		if err != nil {
			return nil, err
		}
		c.peer = p
	}
	c.count(1)
	return c.peer, nil
}

// answers probes the peer twice. One probe is not enough, because over shared memory the probe during which UCX
// notices a loss still succeeds.
func (p *peer) answers(ctx context.Context) bool {
	for range 2 {
		if p.probe(ctx) != nil {
			return false
		}
	}
	return true
}

func (c *conn) quiet() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.reads == 0 && time.Since(c.lastRead) > quietTime
}

func (c *conn) count(change int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reads, c.lastRead = c.reads+change, time.Now()
}

func (c *conn) Close() error {
	if c.peer != nil {
		c.t.leave(c.peer)
	}
	return nil
}
