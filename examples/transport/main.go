// Command kvhaul-plugin-example is a complete transport that uses the public SDK alone.
// The reader sends a plan over TCP, and the source answers with the plan's bytes.
package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strconv"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

func main() { sdk.Serve(sdk.Plugin{Name: "example", Version: "1.0.0", Open: open}) }

type address struct {
	HostPort string
	Key      gate.Key
}

type transport struct {
	*gate.Server // its Close is the transport's
	regions      []sdk.Region
	address      []byte
}

func open(_ context.Context, env sdk.Env) (sdk.Transport, error) {
	var options struct {
		Port int `option:"port"`
	}
	if err := env.Options.Decode(&options); err != nil {
		return nil, err
	}
	l, err := net.Listen("tcp", net.JoinHostPort(env.BindHost, strconv.Itoa(options.Port)))
	if err != nil {
		return nil, err
	}
	port := strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
	self := address{net.JoinHostPort(env.AdvertiseHost, port), gate.NewKey()}
	t := &transport{regions: env.Regions}
	t.Server = gate.Serve(l, self.Key, t.serve)
	t.address, err = json.Marshal(self)
	return t, err
}

func (t *transport) Address() []byte { return t.address }

// Limits asks for one Read at a time on each conn, which has one socket.
func (t *transport) Limits() sdk.Limits { return sdk.Limits{Parallel: 1} }

// serve answers one reader until it goes away or sends nonsense.
func (t *transport) serve(socket net.Conn) {
	out := bufio.NewWriter(socket)
	for out.Flush() == nil {
		var size uint32
		if binary.Read(socket, binary.BigEndian, &size) != nil || size > sdk.MaxEncodedPlan {
			return
		}
		request := make([]byte, size)
		if _, err := io.ReadFull(socket, request); err != nil {
			return
		}
		plan, err := sdk.DecodePlan(request, t.regions) // it checks the bounds
		if err != nil {
			return
		}
		for s := range plan.Segments() {
			_, _ = out.Write(t.regions[plan.SrcRegion()].Data[s.Src:][:s.Len]) // Flush has the error
		}
	}
}

type conn struct {
	regions []sdk.Region
	peer    address
	socket  net.Conn // nil after a failure, until the next read
}

func (t *transport) Dial(ctx context.Context, peer []byte) (sdk.Conn, error) {
	c := &conn{regions: t.regions}
	if err := json.Unmarshal(peer, &c.peer); err != nil {
		return nil, fmt.Errorf("%w: bad address: %w", sdk.ErrUnreachable, err)
	}
	return c, c.use(ctx, func() error { return nil })
}

func (c *conn) Read(ctx context.Context, plan sdk.Plan) error {
	request, err := plan.MarshalBinary()
	if err != nil {
		return err
	}
	return c.use(ctx, func() error {
		size := binary.BigEndian.AppendUint32(nil, uint32(len(request)))
		if _, err := c.socket.Write(append(size, request...)); err != nil {
			return err
		}
		// Only this goroutine writes the memory, so nothing lands once Read has returned.
		in := bufio.NewReader(c.socket)
		for s := range plan.Segments() {
			if _, err := io.ReadFull(in, c.regions[plan.DstRegion()].Data[s.Dst:][:s.Len]); err != nil {
				return err
			}
		}
		return nil
	})
}

// use connects if need be and runs talk, which it interrupts when ctx ends. A socket that has
// failed or been interrupted is dropped: the next read would get this one's bytes from it.
func (c *conn) use(ctx context.Context, talk func() error) (err error) {
	if c.socket == nil {
		if c.socket, err = c.peer.Key.Dial(ctx, "tcp", c.peer.HostPort); err != nil {
			return fmt.Errorf("%w: %w", sdk.ErrPeerGone, err)
		}
	}
	socket := c.socket
	undisturbed := context.AfterFunc(ctx, func() { socket.Close() })
	if err = talk(); undisturbed() && err == nil {
		return nil
	}
	c.Close()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return fmt.Errorf("%w: %w", sdk.ErrPeerGone, err)
}

func (c *conn) Close() (err error) {
	if c.socket != nil {
		err, c.socket = c.socket.Close(), nil
	}
	return err
}
