package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// maxFruitless is how many new streams in a row may break before they bring a read any byte.
const maxFruitless = 3

// A conn is the streams to one peer. A read has a stream to itself, and one that does not run to
// its end closes the stream, so what is left of its bytes can never reach another read.
type conn struct {
	*transport
	peer      address
	endpoints []*endpoint
	handOver  chan *stream // Passes a stream from a read that is done with it to one that could not dial its own, or whose own lags.

	ctx     context.Context // of the probes
	cancel  context.CancelFunc
	probing sync.WaitGroup

	mu   sync.Mutex
	idle []*stream // first in, first out, which spreads reads over the endpoints
}

func (t *transport) Dial(ctx context.Context, data []byte) (sdk.Conn, error) {
	peer, err := t.parseAddress(data)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", sdk.ErrUnreachable, err)
	}
	c := &conn{transport: t, peer: peer, handOver: make(chan *stream)}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	for _, address := range peer.Endpoints {
		c.endpoints = append(c.endpoints, &endpoint{address: address})
	}
	first, err := c.acquire(ctx)
	if failures, ok := errors.AsType[dialFailures](err); ok && !slices.ContainsFunc(failures, isTransient) {
		return nil, errors.Join(fmt.Errorf("%w: %w", sdk.ErrUnreachable, err), c.Close())
	} else if err != nil {
		return nil, errors.Join(classify(ctx, err), c.Close())
	}
	for _, e := range c.endpoints {
		if e != first.endpoint {
			c.doubt(e, false)
		}
	}
	c.release(first)
	return c, nil
}

// Read goes on over another stream, from the byte that it has reached, if one breaks, lags, falls silent
// or brings a damaged record. Only the caller's goroutine writes to the arena, so nothing does once
// Read has returned.
func (c *conn) Read(ctx context.Context, plan sdk.Plan) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	var s *stream
	for fruitless, replaced := 0, 0; ; {
		var err error
		if s == nil {
			if s, err = c.acquire(ctx); err != nil {
				return classify(ctx, err)
			}
		}
		landed, replacement, err := c.attempt(ctx, s, plan, replaced)
		if landed > 0 {
			fruitless, replaced = 0, 0
		}
		if landed == plan.Bytes() {
			err = nil // the stream was closed just after its last byte, and nothing is left to ask for
		}
		switch {
		case err == nil || ctx.Err() != nil:
			if replacement != nil {
				c.release(replacement)
			}
			return classify(ctx, err)
		case replacement != nil:
			replaced++
		case !isBroken(err):
			return err
		case landed == 0 && !s.waited:
			if fruitless++; fruitless == maxFruitless {
				return classify(ctx, err)
			}
		}
		if landed == 0 && s.waited {
			c.closeIdle(s.endpoint) // whatever broke this stream while it was idle has probably broken the other idle ones
		}
		s, plan = replacement, plan.After(landed)
	}
}

// attempt reads on s, which it then releases or closes, and returns how many of the plan's bytes
// have landed. If s was given up as silent or slow, it also returns the stream that is to replace it.
func (c *conn) attempt(ctx context.Context, s *stream, plan sdk.Plan, replaced int) (landed int, replacement *stream, err error) {
	s.ctx, s.landed = ctx, 0
	s.received.Store(0)
	stop := context.AfterFunc(ctx, func() { s.Close() })
	s.watch(replaced)
	err = c.fetch(s, plan)
	replacement, landed = s.unwatch(), s.landed
	s.ctx = nil
	if stop() && err == nil && replacement == nil {
		c.release(s)
		return landed, nil, nil
	}
	c.discard(s)
	if isAny(err, io.EOF, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("it closed the stream (%w)", err)
	}
	if err != nil {
		err = fmt.Errorf("reading from %s: %w", s.endpoint.address, err)
	}
	return landed, replacement, err
}

func (c *conn) fetch(s *stream, plan sdk.Plan) error {
	encoded, err := plan.MarshalBinary()
	if err != nil {
		return err
	}
	if err := s.sendMessage(kindRead, encoded); err != nil {
		return err
	}
	if err = receive(s, c.regions[plan.DstRegion()].Data, plan); errors.Is(err, errDamaged) {
		c.noteDamage(s.endpoint)
	}
	return err
}

// noteDamage counts a damaged record, and logs a warning when the count reaches 1, 2, 4, 8 and so on.
func (t *transport) noteDamage(e *endpoint) {
	if n := t.damaged.Add(1); n&(n-1) == 0 {
		t.log.Warn("a device on the way from "+e.address+" changes bytes, so they are read again", "records", n)
	}
}

func (c *conn) Close() error {
	c.cancel()
	c.probing.Wait()
	for _, e := range c.endpoints {
		c.closeIdle(e)
	}
	return nil
}

// classify turns a stream's failure into the SDK's errors.
func classify(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case isShortage(err):
		return err
	case errors.Is(err, errDamaged):
		return fmt.Errorf("%w: %w", sdk.ErrCorrupt, err)
	case isBroken(err) || errors.Is(err, gate.ErrWrongKey) || errors.As(err, new(dialError)):
		return fmt.Errorf("%w: %w", sdk.ErrPeerGone, err)
	}
	return err
}

// isBroken reports whether the other end or the network has ended a stream, or spoilt it.
func isBroken(err error) bool {
	return isReset(err) || isAny(err, errDamaged, syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ENETUNREACH)
}

func isReset(err error) bool {
	return isAny(err, errLost, io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET, syscall.ECONNABORTED, syscall.EPIPE)
}

// isShortage reports whether either end is out of descriptors.
func isShortage(err error) bool { return gate.Exhausted(err) || errors.Is(err, gate.ErrTurnedAway) }

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}
