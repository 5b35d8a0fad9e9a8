package stream

import (
	"context"
	"math"
	"time"
)

const (
	// A stream may be silent for twice as long as its endpoint's last dial took, within these bounds.
	minPatience = 200 * time.Millisecond
	maxPatience = time.Second
	// crowdedPatience multiplies that for a stream in mid-answer beside others that are not silent.
	// Its link works, so most likely it only waits for a lost packet.
	crowdedPatience = 10
)

// A watchdog looks after a stream while it is being read, since neither a link that goes down nor a
// middlebox that has forgotten the flow sends a word. When the stream falls silent, it dials another.
// Only if that has carried payload while the first still brought nothing is the first closed: a frozen
// peer or a slow link holds up both alike. A read that ends within the patience costs only a timer.
//
// A stream may also lag: one that BBR starts beside busy ones can stay at a tenth of their rate for seconds,
// and its pull then ends long after later ones. A new stream would fare no better, so it takes the next that
// another read is done with.
type watchdog struct {
	timer       *time.Timer
	patience    time.Duration
	stop        chan struct{}
	replacement chan *stream
}

func (c *conn) newWatchdog(s *stream) *watchdog {
	w := &watchdog{stop: make(chan struct{}), replacement: make(chan *stream)}
	w.timer = time.AfterFunc(math.MaxInt64, func() {
		ctx, cancel := context.WithCancel(s.ctx)
		go func() {
			<-w.stop
			cancel()
		}()
		w.replacement <- c.replace(ctx, s, w.patience)
	})
	w.timer.Stop()
	return w
}

// watch must be followed by unwatch. The patience doubles with each stream that was replaced in vain.
func (s *stream) watch(replaced int) {
	w := s.watchdog
	w.patience = s.endpoint.patience() << min(replaced, 5)
	w.timer.Reset(w.patience)
}

// unwatch returns the new stream if s has been closed.
func (s *stream) unwatch() *stream {
	w := s.watchdog
	if w.timer.Stop() {
		return nil
	}
	w.stop <- struct{}{}
	return <-w.replacement
}

// replace returns a stream to use in place of s, which it has closed, or nil once ctx ends.
func (c *conn) replace(ctx context.Context, s *stream, patience time.Duration) *stream {
	var ours, all int64 // the bytes that have come over s, and over all streams to its endpoint
	lags := s.race()
	for silent := 0; ; {
		oursNow, allNow := s.received.Load(), s.endpoint.received.Load()
		if silent++; oursNow != ours {
			silent = 0
		}
		first, doubted := s.endpoint, s.endpoint.doubted.Load()
		if doubted {
			first = c.leastLoaded()
		}
		suspect := silent > 0 && (oursNow == 0 || allNow == all || doubted || silent >= crowdedPatience)
		ours, all = oursNow, allNow
		if suspect {
			// After a failure the old stream is still the best hope.
			if fresh, err := c.connect(ctx, first, c.dialReplacement, nil); err == nil && s.received.Load() == ours {
				s.Close()
				return fresh
			} else if err == nil {
				c.discard(fresh)
			}
		}
		var faster <-chan *stream
		if lags() {
			faster = c.handOver
		}
		select {
		case fresh := <-faster:
			s.Close()
			return fresh
		case <-time.After(patience):
		case <-ctx.Done():
			return nil
		}
	}
}

// race returns a function that reports whether, from now until then, s has had under half of an equal share
// of the bytes from its endpoint.
func (s *stream) race() (lags func() bool) {
	e := s.endpoint
	ours, all := s.received.Load(), e.received.Load()
	return func() bool {
		const noise = 256 << 10
		streams := max(int64(e.held.Load()), 2)
		return 2*streams*(s.received.Load()-ours)+noise < e.received.Load()-all
	}
}

func (c *conn) dialReplacement(ctx context.Context, e *endpoint) (*stream, error) {
	return c.dialAndTest(ctx, e, func(s *stream) error { return s.carry(replacementTest, probeTimeout) })
}
