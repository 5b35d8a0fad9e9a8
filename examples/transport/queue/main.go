// Command queue is a transport around a backend that works in the background and reports on a
// completion queue, as RDMA does. It shows how to keep the first rule there: Read returns only when
// every request that it posted has its completion, also after an error or a cancel.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

func main() { sdk.Serve(sdk.Plugin{Name: "queue", Version: "1.0.0", Open: open}) }

type address struct {
	HostPort string
	Key      gate.Key
}

type transport struct {
	*device // its Close is the transport's
	address []byte

	lastTag atomic.Uint64
	reads   sync.Map // by tag, a chan completion with room for all that its read has outstanding

	completed, flushes atomic.Uint64
	broken             atomic.Pointer[error]
}

func open(_ context.Context, env sdk.Env) (sdk.Transport, error) {
	l, err := net.Listen("tcp", net.JoinHostPort(env.BindHost, "0"))
	if err != nil {
		return nil, err
	}
	self := address{net.JoinHostPort(env.AdvertiseHost, strconv.Itoa(l.Addr().(*net.TCPAddr).Port)), gate.NewKey()}
	t := &transport{device: openDevice(l, self.Key, env.Regions[0].Data)}
	go t.poll()
	t.address, err = json.Marshal(self)
	return t, err
}

// poll hands each completion to its read. It serves all peers, so it must never wait for one.
func (t *transport) poll() {
	for c := range t.completions {
		t.completed.Add(1)
		if read, ok := t.reads.Load(c.tag); ok {
			read.(chan completion) <- c
		} else {
			t.broken.Store(new(fmt.Errorf("the device completed the unknown request %d", c.tag)))
		}
	}
}

func (t *transport) Address() []byte { return t.address }

// Limits asks for one Read at a time on each conn, so that a flush harms no other. A read still has
// many requests outstanding.
func (t *transport) Limits() sdk.Limits { return sdk.Limits{Parallel: 1} }

func (t *transport) Counters() map[string]uint64 {
	return map[string]uint64{"completions": t.completed.Load(), "flushes": t.flushes.Load()}
}

func (t *transport) Health() error {
	if err := t.broken.Load(); err != nil {
		return *err
	}
	return nil
}

type conn struct {
	t    *transport
	peer address
	pair *queuePair // nil after a flush, until the next read
}

func (t *transport) Dial(ctx context.Context, peer []byte) (sdk.Conn, error) {
	c := &conn{t: t}
	if err := json.Unmarshal(peer, &c.peer); err != nil {
		return nil, fmt.Errorf("%w: bad address: %w", sdk.ErrUnreachable, err)
	}
	return c, explain(ctx, c.connect(ctx))
}

func (c *conn) connect(ctx context.Context) (err error) {
	if c.pair == nil {
		c.pair, err = c.t.connect(ctx, c.peer.HostPort, c.peer.Key)
	}
	return err
}

func (c *conn) Read(ctx context.Context, plan sdk.Plan) error {
	if err := c.connect(ctx); err != nil {
		return explain(ctx, err)
	}
	// A cancel only hurries the completions. If your backend has no flush, wait for a moment and
	// then return sdk.ErrNotStopped.
	undisturbed := context.AfterFunc(ctx, c.pair.flush)
	err := c.transfer(ctx, plan)
	if undisturbed() && err == nil {
		return nil
	}
	c.t.flushes.Add(1)
	c.Close()
	return explain(ctx, cmp.Or(err, ctx.Err()))
}

// transfer posts the segments until one fails, and waits for all that it has posted.
func (c *conn) transfer(ctx context.Context, plan sdk.Plan) (err error) {
	tag, done, outstanding := c.t.lastTag.Add(1), make(chan completion, queueDepth), 0
	c.t.reads.Store(tag, done)
	defer c.t.reads.Delete(tag)
	reap := func() {
		next := <-done
		if outstanding, err = outstanding-1, cmp.Or(err, next.err); next.err == nil {
			sdk.Progress(ctx, next.length)
		}
	}
	for s := range plan.Segments() {
		if outstanding == queueDepth {
			reap()
		}
		if err != nil {
			break
		}
		c.pair.post(workRequest{tag, s.Src, s.Dst, s.Len})
		outstanding++
	}
	for outstanding > 0 {
		reap()
	}
	return err
}

func explain(ctx context.Context, err error) error {
	if err == nil || gate.Exhausted(err) || errors.Is(err, gate.ErrTurnedAway) { // one end has no descriptor, and both live
		return err
	}
	return cmp.Or(ctx.Err(), fmt.Errorf("%w: %w", sdk.ErrPeerGone, err))
}

func (c *conn) Close() error {
	if c.pair != nil {
		c.pair.destroy()
		c.pair = nil
	}
	return nil
}
