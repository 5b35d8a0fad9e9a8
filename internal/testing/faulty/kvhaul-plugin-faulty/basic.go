package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"strconv"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// basic is a transport that streams plans over a socket. Its steps are fields, for a bug to wrap or replace.
type basic struct {
	env    sdk.Env
	memory []byte
	self   address
	server io.Closer
	limits sdk.Limits

	start func(net.Listener) io.Closer
	serve func(net.Conn)
	send  func(io.Writer, sdk.Segment)
	close func() error

	dial    func(context.Context, []byte) (*conn, error)
	read    func(*conn, context.Context, sdk.Plan) error
	receive func(io.Reader, sdk.Segment) error
	hangUp  func(*conn)
}

type address struct {
	HostPort string
	Key      gate.Key
}

func openBasic(env sdk.Env, bug func(*basic)) (*basic, error) {
	t := &basic{env: env, memory: env.Regions[0].Data, self: address{Key: gate.NewKey()}, limits: sdk.Limits{Parallel: 1}}
	t.start = func(l net.Listener) io.Closer { return gate.Serve(l, t.self.Key, t.serve) }
	t.serve = func(socket net.Conn) { _ = t.answer(socket) } // a reader may go away as it likes
	t.send = func(w io.Writer, s sdk.Segment) { _, _ = w.Write(t.memory[s.Src:][:s.Len]) }
	t.close = func() error { return t.server.Close() }
	t.dial, t.read, t.hangUp = t.connect, (*conn).stream, (*conn).drop
	t.receive = func(r io.Reader, s sdk.Segment) error {
		_, err := io.ReadFull(r, t.memory[s.Dst:][:s.Len])
		return err
	}
	bug(t)
	l, err := net.Listen("tcp", net.JoinHostPort(t.env.BindHost, "0"))
	if err != nil {
		return nil, err
	}
	t.self.HostPort = net.JoinHostPort(t.env.AdvertiseHost, strconv.Itoa(l.Addr().(*net.TCPAddr).Port))
	t.server = t.start(l)
	return t, nil
}

func (t *basic) Address() []byte    { return must(json.Marshal(t.self)) }
func (t *basic) Limits() sdk.Limits { return t.limits }
func (t *basic) Close() error       { return t.close() }

func (t *basic) Dial(ctx context.Context, address []byte) (sdk.Conn, error) {
	return t.dial(ctx, address)
}

var errBadPlan = errors.New("the plan is out of bounds")

// answer serves a reader, and returns nil if that one leaves between two requests.
func (t *basic) answer(socket net.Conn) error {
	for out := bufio.NewWriter(socket); ; {
		var size uint32
		if err := binary.Read(socket, binary.BigEndian, &size); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		request := make([]byte, size)
		if _, err := io.ReadFull(socket, request); err != nil {
			return err
		}
		plan, err := sdk.DecodePlan(request, t.env.Regions)
		if err != nil {
			return errors.Join(errBadPlan, err)
		}
		for s := range plan.Segments() {
			t.send(out, s)
		}
		if err := out.Flush(); err != nil {
			return err
		}
	}
}

type conn struct {
	*basic
	peer   address
	socket net.Conn
}

func (t *basic) connect(ctx context.Context, peer []byte) (*conn, error) {
	c := &conn{basic: t}
	if err := json.Unmarshal(peer, &c.peer); err != nil {
		return nil, errors.Join(sdk.ErrUnreachable, err)
	}
	return c, c.redial(ctx)
}

func (c *conn) Read(ctx context.Context, p sdk.Plan) error { return c.read(c, ctx, p) }

func (c *conn) Close() error {
	c.hangUp(c)
	return nil
}

func (c *conn) redial(ctx context.Context) (err error) {
	if c.socket == nil {
		c.socket, err = c.peer.Key.Dial(ctx, "tcp", c.peer.HostPort)
	}
	return err
}

func (c *conn) drop() {
	if c.socket != nil {
		c.socket.Close()
		c.socket = nil
	}
}

func (c *conn) stream(ctx context.Context, p sdk.Plan) error {
	if err := c.redial(ctx); err != nil {
		return errors.Join(sdk.ErrPeerGone, err)
	}
	socket := c.socket
	stop := context.AfterFunc(ctx, func() { socket.Close() })
	err := c.exchange(p)
	if stop() && err == nil {
		return nil
	}
	c.drop()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return errors.Join(sdk.ErrPeerGone, err)
}

func (c *conn) ask(p sdk.Plan) error {
	request := must(p.MarshalBinary())
	_, err := c.socket.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(request))), request...))
	return err
}

func (c *conn) exchange(p sdk.Plan) error {
	if err := c.ask(p); err != nil {
		return err
	}
	in := bufio.NewReader(c.socket)
	for s := range p.Segments() {
		if err := c.receive(in, s); err != nil {
			return err
		}
	}
	return nil
}
