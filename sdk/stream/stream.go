package stream

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

const (
	// A read with no stream waits for descriptors, ours or the peer's, or for room in its backlog, for shortageTimeout.
	shortageTimeout = 1500 * time.Millisecond
	redialPause     = 20 * time.Millisecond
)

// A stream is a proven connection. It is either idle or held by one read.
type stream struct {
	*socket
	endpoint *endpoint
	watchdog *watchdog
	waited   bool        // it has been idle, so it may have been broken without our noticing
	resume   func() bool // takes it back from the pool

	ctx      context.Context // of the read that holds it
	landed   int             // bytes of that read
	received atomic.Int64    // bytes from the network for that read, which land later if they are encrypted
}

func (s *stream) countArrived(n int) {
	s.received.Add(int64(n))
	s.endpoint.received.Add(int64(n))
}

func (s *stream) countLanded(n int) {
	s.landed += n
	sdk.Progress(s.ctx, n)
}

// Read counts the bytes of an encrypted stream as they come, so that a slow link is not taken for a dead one.
func (s *stream) Read(p []byte) (int, error) {
	n, err := s.socket.Read(p)
	if n > 0 && s.ciphers != nil {
		s.countArrived(n)
		sdk.Arriving(s.ctx)
	}
	return n, err
}

// acquire returns an idle stream, a new one, or one that another read hands over. If dialing fails while other
// reads hold streams, it waits for one of those, since they may still work.
func (c *conn) acquire(ctx context.Context) (*stream, error) {
	s, e := c.takeIdle(c.pool.Short())
	if s != nil {
		return s, nil
	}
	defer e.dialing.Add(-1)
	var err error
	var failed time.Time // when the first dial did
	for resets := 0; ; {
		if c.held() == 0 || err == nil && !c.pool.Short() {
			if s, err = c.connect(ctx, e, c.dialForRead, c.handOver); err == nil {
				return s, nil
			}
			switch failed = cmp.Or(failed, time.Now()); {
			case c.held() > 0:
			case (isShortage(err) || mayBeBusy(err)) && time.Since(failed) < shortageTimeout:
			// A crowded gate closes slow proofs, and the network may have damaged one.
			case (isReset(err) || isAny(err, errDamaged, gate.ErrWrongKey)) && resets+1 < maxFruitless:
				resets++
			default:
				return nil, err
			}
		}
		select {
		case s = <-c.handOver:
			return s, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(redialPause):
		}
		var unused *endpoint
		if s, unused = c.takeIdle(true); s != nil {
			return s, nil
		}
		unused.dialing.Add(-1)
	}
}

func (c *conn) dialForRead(ctx context.Context, e *endpoint) (*stream, error) {
	if e.doubted.Load() {
		return c.dialReplacement(ctx, e)
	}
	return c.dial(ctx, e)
}

// takeIdle returns an idle stream to one of the least used endpoints or, with anyEndpoint, to any. If there is
// none, it returns the endpoint to dial instead. It has then added 1 to that endpoint's dialing, which the caller
// must undo.
func (c *conn) takeIdle(anyEndpoint bool) (*stream, *endpoint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	best := c.leastLoaded()
	for {
		i := slices.IndexFunc(c.idle, func(s *stream) bool { return anyEndpoint || s.endpoint.load() <= best.load() })
		if i < 0 {
			best.dialing.Add(1)
			return nil, best
		}
		s := c.idle[i]
		if c.idle = slices.Delete(c.idle, i, i+1); s.resume() {
			s.endpoint.held.Add(1)
			return s, nil
		}
	}
}

// held returns how many streams are not idle.
func (c *conn) held() (n int) {
	for _, e := range c.endpoints {
		n += int(e.held.Load())
	}
	return n
}

// release gives up a stream that is fit for another read.
func (c *conn) release(s *stream) {
	s.waited = true
	select {
	case c.handOver <- s:
		return
	default:
	}
	s.resume = c.pool.Idle(s, true)
	c.mu.Lock()
	defer c.mu.Unlock()
	s.endpoint.held.Add(-1)
	if c.idle = append(c.idle, s); len(c.idle)+c.held() > c.Streams {
		c.closeSurplus()
	}
}

// closeSurplus closes an idle stream of the endpoint that has the most, to keep them spread.
func (c *conn) closeSurplus() {
	streams := map[*endpoint]int{}
	for _, s := range c.idle {
		streams[s.endpoint]++
	}
	weight := func(s *stream) int { return streams[s.endpoint] + s.endpoint.load() }
	surplus := slices.MaxFunc(c.idle, func(a, b *stream) int { return weight(a) - weight(b) })
	c.closeIdleIf(func(s *stream) bool { return s == surplus })
}

// discard closes a stream that is held.
func (c *conn) discard(s *stream) {
	s.Close()
	s.endpoint.held.Add(-1)
}

func (c *conn) closeIdle(e *endpoint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeIdleIf(func(s *stream) bool { return s.endpoint == e })
}

func (c *conn) closeIdleIf(unwanted func(*stream) bool) {
	c.idle = slices.DeleteFunc(c.idle, func(s *stream) bool {
		if !unwanted(s) {
			return false
		}
		if s.resume() {
			s.Close()
		}
		return true
	})
}
