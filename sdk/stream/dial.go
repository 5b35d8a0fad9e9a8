package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// headStart is how long a dial runs alone before other endpoints are dialed beside it.
const headStart = 25 * time.Millisecond

// dialFailures has an error for each endpoint that was tried.
type dialFailures []error

func (f dialFailures) Error() string {
	return strings.ReplaceAll(errors.Join(f...).Error(), "\n", "; ")
}

func (f dialFailures) Unwrap() []error { return f }

type dialFunc func(context.Context, *endpoint) (*stream, error)

// connect returns a new stream to whichever endpoint dial finishes with first. It begins with only the given one.
// If that is slow or fails, it also dials the others: the trusted ones after headStart, and those in doubt after
// minPatience. From then on it will also take a stream from handOver.
func (c *conn) connect(ctx context.Context, first *endpoint, dial dialFunc, handOver <-chan *stream) (*stream, error) {
	type result struct {
		stream *stream
		err    error
	}
	results, running := make(chan result, len(c.endpoints)), 0
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		for cancel(); running > 0; running-- {
			if r := <-results; r.err == nil {
				c.discard(r.stream)
			}
		}
	}()
	left := slices.Clone(c.endpoints)
	start := func(chosen func(*endpoint) bool) {
		left = slices.DeleteFunc(left, func(e *endpoint) bool {
			if !chosen(e) {
				return false
			}
			running++
			go func() {
				s, err := dial(ctx, e)
				results <- result{s, err}
			}()
			return true
		})
	}
	all := func(*endpoint) bool { return true }

	start(func(e *endpoint) bool { return e == first })
	slow, slower := time.After(headStart), time.After(minPatience)
	var failures dialFailures
	var handed <-chan *stream
	for running > 0 {
		select {
		case <-slow:
			start(func(e *endpoint) bool { return !e.doubted.Load() })
		case <-slower:
			start(all)
			handed = handOver
		case s := <-handed:
			return s, nil
		case r := <-results:
			if running--; r.err == nil {
				if r.stream.endpoint != first {
					c.doubt(first, true)
				}
				return r.stream, nil
			}
			if failures = append(failures, r.err); isShortage(r.err) || ctx.Err() != nil {
				return nil, failures // no other endpoint would do better
			}
			if running == 0 {
				start(all)
			}
		}
	}
	return nil, failures
}

// dial returns a stream to e, which the caller holds.
func (c *conn) dial(ctx context.Context, e *endpoint) (*stream, error) {
	began := time.Now()
	socket, err := c.prove(ctx, e.address)
	for gate.Exhausted(err) && c.pool.MakeRoom() {
		socket, err = c.prove(ctx, e.address)
	}
	if err != nil {
		return nil, explain(e.address, err)
	}
	socket.sendTimeout = c.Timeout
	e.handshake.Store(int64(time.Since(began)))
	e.held.Add(1)
	s := &stream{socket: socket, endpoint: e}
	s.arrived, s.land, s.watchdog = s.countArrived, s.countLanded, c.newWatchdog(s)
	return s, nil
}

func (c *conn) prove(ctx context.Context, address string) (*socket, error) {
	s, err := c.handshake(ctx, gate.Key(c.peer.Key), address)
	// The resolver does not say when it lacked a descriptor, and may call the name unknown.
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		if f, openErr := os.Open("/"); openErr == nil {
			f.Close()
		} else if gate.Exhausted(openErr) {
			return nil, fmt.Errorf("looking up %s: %w", address, errors.Unwrap(openErr))
		}
	}
	return s, err
}

// explain adds what the operator can do about a failed dial.
func explain(address string, err error) error {
	host, _, _ := net.SplitHostPort(address) // parseAddress has checked it
	switch why := caveat(host); {
	case gate.Exhausted(err):
		return fmt.Errorf("this plugin is out of file descriptors, so raise `ulimit -n` here: %w", err)
	case errors.Is(err, gate.ErrTurnedAway):
		return fmt.Errorf("%w, so raise `ulimit -n` there", err)
	case why != "":
		return fmt.Errorf("%w (that address %s)", err, why)
	}
	return err
}

// isTransient reports whether a dial that failed with err could succeed later.
func isTransient(err error) bool {
	dns, _ := errors.AsType[*net.DNSError](err)
	return !isAny(err, sdk.ErrUnreachable, syscall.ENETUNREACH, syscall.EAFNOSUPPORT) && (dns == nil || !dns.IsNotFound)
}
