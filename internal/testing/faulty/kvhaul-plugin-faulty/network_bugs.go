package main

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// networkBugs are like basicBugs, for addresses, errors, ports and bytes that come as they like.
var networkBugs = map[faulty.Fault]func(*basic){
	// Addresses.
	"binds-everywhere":    func(t *basic) { t.env.BindHost = "" },
	"advertises-its-bind": func(t *basic) { t.env.AdvertiseHost = t.env.BindHost },
	"advertises-only-ips": func(t *basic) { netip.MustParseAddr(t.env.AdvertiseHost) },
	"splits-at-the-colon": func(t *basic) { t.env.BindHost, _, _ = strings.Cut(t.env.BindHost, ":1") },
	"has-a-fixed-key":     func(t *basic) { t.self.Key = gate.Key{1} },
	"trusts-plans": func(t *basic) {
		t.serve = func(socket net.Conn) {
			if err := t.answer(socket); errors.Is(err, errBadPlan) {
				panic(err)
			}
		}
	},

	// Errors.
	"hides-peer-gone":        readErrors(func(error) error { return errors.New("i/o failed") }),
	"calls-a-cancel-a-death": readErrors(func(error) error { return sdk.ErrPeerGone }),
	"hides-unreachable":      dialErrors(func(error) error { return errors.New("no luck") }),
	"calls-all-gone":         dialErrors(func(err error) error { return errors.Join(sdk.ErrPeerGone, err) }),
	"calls-all-unreachable":  dialErrors(func(err error) error { return errors.Join(sdk.ErrUnreachable, err) }),

	// Bytes in pieces.
	"reads-once": func(t *basic) {
		t.receive = func(r io.Reader, s sdk.Segment) error {
			if s.Len > 16 {
				_, err := io.ReadFull(r, t.memory[s.Dst:][:s.Len])
				return err
			}
			_, err := r.Read(t.memory[s.Dst:][:s.Len])
			return err
		}
	},
	"takes-the-end-for-success": func(t *basic) {
		receive := t.receive
		t.receive = func(r io.Reader, s sdk.Segment) error {
			if err := receive(r, s); !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, io.EOF) {
				return err
			}
			return nil
		}
	},

	// Ports.
	"few-accept-slots": func(t *basic) {
		accepted := 0
		acceptLoop(func(net.Conn) (goOn bool) { accepted++; return accepted < 20 })(t)
	},
	"stops-accepting-on-an-error": acceptLoop(func(c net.Conn) (goOn bool) { return c != nil }),
	"keeps-strangers": func(t *basic) {
		var kept sync.Map
		t.start = func(l net.Listener) io.Closer {
			go func() {
				for c, err := l.Accept(); err == nil; c, err = l.Accept() {
					kept.Store(c, nil)
				}
			}()
			return l
		}
	},
	"close-waits-for-readers": func(t *basic) {
		var serving sync.WaitGroup
		serve, stop := t.serve, t.close
		t.serve = func(socket net.Conn) {
			serving.Add(1)
			defer serving.Done()
			serve(socket)
		}
		t.close = func() error {
			serving.Wait()
			return stop()
		}
	},
}

func readErrors(change func(error) error) func(*basic) {
	return func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if err := c.stream(ctx, p); err != nil {
				return change(err)
			}
			return nil
		}
	}
}

func dialErrors(change func(error) error) func(*basic) {
	return func(t *basic) {
		t.dial = func(ctx context.Context, peer []byte) (*conn, error) {
			c, err := t.connect(ctx, peer)
			if err != nil {
				return nil, change(err)
			}
			return c, nil
		}
	}
}

// acceptLoop calls after with each connection that is accepted, or with nil upon an error.
func acceptLoop(after func(net.Conn) (goOn bool)) func(*basic) {
	return func(t *basic) {
		start := t.start
		t.start = func(l net.Listener) io.Closer { return start(watchedListener{l, after}) }
	}
}

type watchedListener struct {
	net.Listener
	after func(net.Conn) bool
}

func (l watchedListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if !l.after(c) {
		hang()
	}
	return c, err
}
