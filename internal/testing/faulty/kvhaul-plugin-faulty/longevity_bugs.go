package main

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/sdk"
)

// shortTimeout is a timeout that the suite's tests have time to outwait.
const shortTimeout = 400 * time.Millisecond

// longevityBugs are like basicBugs, and show only with time or with many operations.
var longevityBugs = map[faulty.Fault]func(*basic){
	// Leaks on one path.
	"remembers-each-read": func(t *basic) {
		var kept sync.Map
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			kept.Store(new([256]byte), nil)
			return c.stream(ctx, p)
		}
	},
	"leaks-on-failed-reads": readErrors(leakGoroutine),
	"leaks-on-failed-dials": dialErrors(leakGoroutine),
	"leaks-on-lost-readers": func(t *basic) {
		t.serve = func(socket net.Conn) {
			if t.answer(socket) != nil {
				select {}
			}
		}
	},
	"27-bit-byte-count": func(t *basic) {
		var count atomic.Int64
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if count.Add(int64(p.Bytes())) >= 1<<27 {
				return errors.New("the sequence number has wrapped")
			}
			return c.stream(ctx, p)
		}
	},

	// Deadlines.
	"leaves-the-dials-deadline": func(t *basic) {
		t.dial = func(ctx context.Context, peer []byte) (*conn, error) {
			c, err := t.connect(ctx, peer)
			if err == nil {
				err = c.socket.SetDeadline(time.Now().Add(shortTimeout))
			}
			return c, err
		}
	},
	"times-reads-out": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			ctx, cancel := context.WithTimeout(ctx, shortTimeout)
			defer cancel()
			if c.stream(ctx, p) != nil {
				return errors.New("the read timed out")
			}
			return nil
		}
	},
	"takes-a-timeout-for-success": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			limited, cancel := context.WithTimeout(ctx, shortTimeout)
			defer cancel()
			if err := c.stream(limited, p); !errors.Is(err, context.DeadlineExceeded) {
				return err
			}
			return nil
		}
	},
	"wipes-on-close": func(t *basic) {
		var last sync.Map
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			last.Store(c, t.firstByte(p))
			return c.stream(ctx, p)
		}
		t.hangUp = func(c *conn) {
			if at, ok := last.Load(c); ok {
				*at.(*byte) = 0
			}
			c.drop()
		}
	},
}

func leakGoroutine(err error) error {
	go hang()
	return err
}
