package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

const (
	// A dial waits for descriptors for shortageTimeout.
	shortageTimeout = 500 * time.Millisecond
	redialPause     = 20 * time.Millisecond
)

// A conn is a peer's regions, mapped for as long as its plugin lives.
type conn struct {
	transport *transport
	socket    *net.UnixConn
	watching  sync.WaitGroup

	mu       sync.RWMutex // held shared while copying
	theirs   []mapping    // nil once the peer is gone
	unmapErr error
}

type mapping struct {
	data  []byte
	unmap func() error
}

func (t *transport) Dial(ctx context.Context, data []byte) (sdk.Conn, error) {
	peer, err := parseAddress(data)
	if err == nil {
		err = t.address.reaches(peer.location)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", sdk.ErrUnreachable, err)
	}
	// If we are out of descriptors, wait a moment: the host hangs up on idle peers just before it dials new ones,
	// so some are probably being freed.
	for began := time.Now(); ; time.Sleep(redialPause) {
		c, err := t.dial(ctx, peer)
		if !gate.Exhausted(err) {
			return c, err
		}
		if t.pool.MakeRoom(); time.Since(began) >= shortageTimeout {
			return nil, fmt.Errorf("this plugin is out of file descriptors, so raise `ulimit -n` here: %w", err)
		}
	}
}

func (t *transport) dial(ctx context.Context, peer address) (sdk.Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "unix", peer.Socket)
	if err != nil {
		return nil, dialError(ctx, err)
	}
	c := &conn{transport: t, socket: socket.(*net.UnixConn)}
	stop := context.AfterFunc(ctx, func() { socket.Close() })
	err = c.handshake(gate.Key(peer.Key))
	if !stop() || err != nil {
		socket.Close()
		c.unmap()
		return nil, dialError(ctx, err)
	}
	// A dead peer's arena is freed only when the last mapping of it goes, so do not wait for Close.
	c.watching.Go(func() {
		awaitEnd(socket)
		c.unmap()
	})
	return c, nil
}

func dialError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	for _, gone := range []error{syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF, io.ErrUnexpectedEOF, gate.ErrWrongKey} {
		if errors.Is(err, gone) {
			return fmt.Errorf("%w: %w", sdk.ErrPeerGone, err)
		}
	}
	return err
}

func (c *conn) handshake(key gate.Key) error {
	if err := key.Answer(c.socket); err != nil {
		return err
	}
	files, err := receiveGrant(c.socket)
	if err != nil {
		return err
	}
	defer closeAll(files)
	for i, f := range files {
		if err := c.mapRegion(f); err != nil {
			return fmt.Errorf("mapping the peer's region %d: %w", i, err)
		}
	}
	return nil
}

func (c *conn) mapRegion(f *os.File) error {
	if err := checkSealed(f); err != nil {
		return err
	}
	data, unmap, err := sdk.MapPeer(f)
	if err == nil {
		c.theirs = append(c.theirs, mapping{data, unmap})
	}
	return err
}

func (c *conn) unmap() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.theirs {
		c.unmapErr = errors.Join(c.unmapErr, m.unmap())
	}
	c.theirs = nil
}

// Read looks at ctx only once, because a slice is copied in under a millisecond.
func (c *conn) Read(ctx context.Context, plan sdk.Plan) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.theirs == nil {
		return fmt.Errorf("%w: its shm plugin closed the socket", sdk.ErrPeerGone)
	}
	if plan.SrcRegion() >= len(c.theirs) {
		return fmt.Errorf("the plan reads region %d, and the peer granted %d", plan.SrcRegion(), len(c.theirs))
	}
	return copyPlan(c.transport.regions[plan.DstRegion()].Data, c.theirs[plan.SrcRegion()].data, plan, c.transport.NonTemporal)
}

func (c *conn) Close() error {
	err := c.socket.Close()
	c.watching.Wait()
	return errors.Join(err, c.unmapErr)
}
