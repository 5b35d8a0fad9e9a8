package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// fallbackTimeout is how long one of several endpoints has to connect before the next is tried.
const fallbackTimeout = time.Second

// A conn is the streams to one peer. A read has a stream to itself, and one that does not run to
// its end closes the stream, so what is left of its bytes can never reach another read.
type conn struct {
	regions []sdk.Region
	peer    address
	idle    chan *stream // first in, first out, which spreads reads over the endpoints
}

type stream struct {
	endpoint int     // the one that it last used, or is to try first
	socket   *socket // nil until a read needs it
}

func (t *transport) Dial(ctx context.Context, data []byte) (sdk.Conn, error) {
	peer, err := parseAddress(data)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", sdk.ErrUnreachable, err)
	}
	c := &conn{regions: t.regions, peer: peer, idle: make(chan *stream, t.Streams)}
	first := &stream{}
	if failures := c.connect(ctx, first); failures != nil {
		err := errors.Join(failures...)
		if !slices.ContainsFunc(failures, isTransient) {
			return nil, fmt.Errorf("%w: %w", sdk.ErrUnreachable, err)
		}
		return nil, classify(ctx, err)
	}
	c.idle <- first
	for i := 1; i < t.Streams; i++ {
		c.idle <- &stream{endpoint: i % len(peer.Endpoints)}
	}
	return c, nil
}

// connect opens s, on another endpoint if its own does not answer. It returns each one's failure.
func (c *conn) connect(ctx context.Context, s *stream) (failures []error) {
	for left := len(c.peer.Endpoints); left > 0; left-- {
		var err error
		if s.socket, err = dial(ctx, c.peer.Endpoints[s.endpoint], gate.Key(c.peer.Key), left > 1); err == nil {
			return nil
		}
		if failures = append(failures, err); ctx.Err() != nil {
			break
		}
		s.endpoint = (s.endpoint + 1) % len(c.peer.Endpoints)
	}
	return failures
}

func dial(ctx context.Context, endpoint string, key gate.Key, hasFallback bool) (*socket, error) {
	if hasFallback {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, fallbackTimeout)
		defer cancel()
	}
	c, err := key.Dial(ctx, "tcp", endpoint)
	if err != nil {
		return nil, err
	}
	s, err := newSocket(c)
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return s, nil
}

// isTransient reports whether a dial that failed with err could succeed later.
func isTransient(err error) bool {
	dns, _ := errors.AsType[*net.DNSError](err)
	return !isAny(err, syscall.ENETUNREACH, syscall.EAFNOSUPPORT) && (dns == nil || !dns.IsNotFound)
}

func (c *conn) Read(ctx context.Context, plan sdk.Plan) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	var s *stream
	select {
	case s = <-c.idle:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { c.idle <- s }()
	if s.socket == nil {
		if failures := c.connect(ctx, s); failures != nil {
			return classify(ctx, errors.Join(failures...))
		}
	}

	socket := s.socket
	stop := context.AfterFunc(ctx, func() { socket.Close() })
	err := c.fetch(socket, plan)
	if !stop() || err != nil {
		socket.Close()
		s.socket = nil
	}
	if err != nil {
		return classify(ctx, fmt.Errorf("reading from %s: %w", c.peer.Endpoints[s.endpoint], err))
	}
	return nil
}

func (c *conn) fetch(s *socket, plan sdk.Plan) error {
	encoded, err := plan.MarshalBinary()
	if err != nil {
		return err
	}
	if _, err := s.Write(appendMessage(nil, kindRead, encoded)); err != nil {
		return err
	}
	if err := readAnswer(s, plan.Bytes()); err != nil {
		return err
	}
	return receive(s, c.regions[plan.DstRegion()].Data, plan)
}

func (c *conn) Close() (err error) {
	for range cap(c.idle) {
		if s := <-c.idle; s.socket != nil {
			err = errors.Join(err, s.socket.Close())
		}
	}
	return err
}

// classify turns a stream's failure into the SDK's errors.
func classify(ctx context.Context, err error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case isAny(err, io.EOF, io.ErrUnexpectedEOF, gate.ErrWrongKey, syscall.ECONNREFUSED, syscall.ECONNRESET,
		syscall.ECONNABORTED, syscall.EPIPE, syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH):
		return fmt.Errorf("%w: %w", sdk.ErrPeerGone, err)
	}
	return err
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}
