package stream

import (
	"context"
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

func (c *conn) leastLoaded() *endpoint {
	return slices.MinFunc(c.endpoints, func(a, b *endpoint) int { return a.load() - b.load() })
}

// patience returns how long a stream to the endpoint may be silent.
func (e *endpoint) patience() time.Duration {
	return min(max(2*time.Duration(e.handshake.Load()), minPatience), maxPatience)
}

// doubt keeps reads off e, and probes it in the background until it carries payload. The test is harder if the
// endpoint has failed than if it is merely new.
func (c *conn) doubt(e *endpoint, hasFailed bool) {
	if e.doubted.Swap(true) {
		return
	}
	c.closeIdle(e)
	c.probing.Go(func() {
		defer c.down.Delete(e)
		for down := false; ; hasFailed = true {
			received := e.received.Load()
			s, err := c.probe(e, hasFailed)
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

func (c *conn) probe(e *endpoint, hasFailed bool) (*stream, error) {
	select {
	case c.probes <- struct{}{}:
		defer func() { <-c.probes }()
	case <-c.ctx.Done():
		return nil, c.ctx.Err()
	}
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	dialing := time.AfterFunc(probeTimeout, cancel)
	defer dialing.Stop()
	s, err := c.dialAndTest(ctx, e, func(s *stream) error {
		if dialing.Stop(); hasFailed {
			return s.endure()
		}
		return s.carry(maxZeros, probeTimeout)
	})
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no answer within %s", probeTimeout)
	}
	return s, err
}

// describeDown names the addresses of peers that are down, or returns "".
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
