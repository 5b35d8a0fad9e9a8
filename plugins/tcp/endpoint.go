package tcp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

const (
	probeTimeout = 2500 * time.Millisecond // time for a second SYN
	probePause   = 2 * time.Second
	maxProbes    = 1024
)

// An endpoint is one of a peer's addresses.
type endpoint struct {
	address       string
	held, dialing atomic.Int32 // streams that are not idle, and reads that are getting one
	doubted       atomic.Bool  // reads avoid it until a probe succeeds
	received      atomic.Int64 // bytes
	handshake     atomic.Int64 // how long the last dial took
}

// load is lowest for the endpoint that the next read should use.
func (e *endpoint) load() int {
	n := int(e.held.Load() + e.dialing.Load())
	if e.doubted.Load() {
		n += 4 * maxStreams
	}
	return n
}

// doubt keeps reads off e, and dials it in the background until it answers.
func (c *conn) doubt(e *endpoint) {
	if e.doubted.Swap(true) {
		return
	}
	c.closeIdle(e)
	c.probing.Go(func() {
		defer c.down.Delete(e)
		for down := false; ; {
			received := e.received.Load()
			s, err := c.probe(e)
			switch {
			case err == nil:
				if down {
					c.log.Info("the peer's address " + e.address + " is up, and in use again")
				}
				e.doubted.Store(false)
				c.release(s)
				return
			case down || c.ctx.Err() != nil || isShortage(err) || e.received.Load() != received:
			default:
				down = true
				c.down.Store(e, nil)
				c.log.Warn("the peer's address "+e.address+" is down, so its others are used", "error", err)
			}
			select {
			case <-time.After(probePause):
			case <-c.ctx.Done():
				return
			}
		}
	})
}

func (c *conn) probe(e *endpoint) (*stream, error) {
	select {
	case c.probes <- struct{}{}:
		defer func() { <-c.probes }()
	case <-c.ctx.Done():
		return nil, c.ctx.Err()
	}
	ctx, cancel := context.WithTimeout(c.ctx, probeTimeout)
	defer cancel()
	s, err := c.dial(ctx, e)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer within %s", probeTimeout)
	}
	return s, err
}

// describeDown names the addresses of peers that do not answer, or returns "".
func (t *transport) describeDown() string {
	const most = 8
	var down []string
	for e := range t.down.Range {
		down = append(down, e.(*endpoint).address)
	}
	slices.Sort(down)
	switch down = slices.Compact(down); {
	case len(down) == 0:
		return ""
	case len(down) > most:
		down = append(down[:most], fmt.Sprintf("and %d more", len(down)-most))
	}
	return "peers' addresses that are down: " + strings.Join(down, ", ")
}
