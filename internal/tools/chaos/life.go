package chaos

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// A life is one incarnation of a host, as its engine sees it.
type life struct {
	*rig.Host
	node    *node
	blocks  *pool
	mayExit atomic.Bool               // we have told it to
	thawed  atomic.Pointer[time.Time] // when we last let it go on after a freeze

	mu       sync.Mutex
	expected map[string]chan api.Event // by id
}

func (c *campaign) newLife(n *node, h *rig.Host) *life {
	l := &life{Host: h, node: n, expected: map[string]chan api.Event{}}
	l.blocks = newPool(n.layout, h.Arena(), n.config.Cache.Blocks, func(err error) {
		c.tally.broken(lateWrite, "a block of %s was written while no request owned it: %v", n.name(), err)
	})
	c.running.Go(func() {
		var seq uint64
		for e := range h.Endings() {
			if seq++; e.Seq != seq {
				c.tally.broken(missingEvent, "%s gave event %d where %d was due", n.name(), e.Seq, seq)
				seq = e.Seq
			}
			if !l.deliver(e) {
				c.tally.broken(duplicateEvent, "%s ended %s, which was not live: %+v", n.name(), e.ID, e)
			}
		}
		if !l.mayExit.Load() {
			c.tally.broken(hostDeath, "%s died: %s", n.name(), h.LastWords())
		}
		l.blocks.close()
		_ = h.Close() // unmapping what was mapped does not fail
	})
	return l
}

// expect returns where the event of the request id will come.
func (l *life) expect(id string) <-chan api.Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.expected[id] = make(chan api.Event, 1)
	return l.expected[id]
}

func (l *life) deliver(e api.Event) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	to, ok := l.expected[e.ID]
	if ok {
		delete(l.expected, e.ID)
		to <- e
	}
	return ok
}

func (l *life) thaw() {
	l.thawed.Store(new(time.Now()))
	rig.Thaw(l.Process)
}

func (l *life) over() bool {
	select {
	case <-l.Exited():
		return true
	default:
		return false
	}
}
