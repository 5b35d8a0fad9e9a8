package main

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// capacityBugs are like basicBugs, and show only while many operations are under way, or one is stuck.
var capacityBugs = map[faulty.Fault]func(*basic){
	"128-reads-at-once": func(t *basic) {
		var s slots
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			return s.use(func() error { return c.stream(ctx, p) })
		}
	},
	"128-dials-at-once": func(t *basic) {
		var s slots
		t.dial = func(ctx context.Context, peer []byte) (c *conn, err error) {
			err = s.use(func() (err error) {
				c, err = t.connect(ctx, peer)
				return err
			})
			return c, err
		}
	},
	"128-answers-at-once": func(t *basic) {
		var s slots
		t.serve = func(socket net.Conn) {
			_ = t.answer(writesThrough{socket, s.use}) // a reader may go away as it likes
		}
	},
	"serves-128-readers": func(t *basic) {
		senders := make(chan struct{}, 128)
		t.serve = func(socket net.Conn) {
			_ = t.answer(writesThrough{socket, func(write func() error) error {
				senders <- struct{}{}
				defer func() { <-senders }()
				return write()
			}})
		}
	},
	"close-waits-for-a-timeout": func(t *basic) {
		var sending sync.RWMutex
		stop := t.close
		t.serve = func(socket net.Conn) {
			_ = t.answer(writesThrough{socket, func(write func() error) error {
				sending.RLock()
				defer sending.RUnlock()
				return errors.Join(socket.SetWriteDeadline(time.Now().Add(20*time.Second)), write())
			}})
		}
		t.close = func() error {
			sending.Lock()
			defer sending.Unlock()
			return stop()
		}
	},
	"ignores-a-failed-proof": func(t *basic) {
		t.start = func(l net.Listener) io.Closer {
			return gate.ServeFunc(l, func(c net.Conn) (net.Conn, error) {
				_, _ = t.self.Key.Accept(c)
				return c, nil
			}, t.serve)
		}
	},
}

// slots is a table that refuses what it has no room for.
type slots struct{ used atomic.Int32 }

func (s *slots) use(work func() error) error {
	defer s.used.Add(-1)
	if s.used.Add(1) > 128 {
		return errors.New("there is no free slot")
	}
	return work()
}

// writesThrough is a socket that passes each of its writes to a function, which may run it.
type writesThrough struct {
	net.Conn
	around func(write func() error) error
}

func (w writesThrough) Write(b []byte) (n int, err error) {
	err = w.around(func() (err error) {
		n, err = w.Conn.Write(b)
		return err
	})
	return n, err
}
