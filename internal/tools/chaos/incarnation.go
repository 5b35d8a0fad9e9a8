package chaos

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// An incarnation is one process of a host, as its engine sees it.
type incarnation struct {
	*rig.Host
	node     *node
	blocks   *pool
	mayExit  atomic.Bool               // we have killed it or asked it to stop
	thawed   atomic.Pointer[time.Time] // when we last resumed it after a freeze
	expected sync.Map                  // a live request's id to the channel that takes its event
}

func (c *campaign) newIncarnation(n *node, h *rig.Host) *incarnation {
	l := &incarnation{Host: h, node: n}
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
			if to, ok := l.expected.LoadAndDelete(e.ID); ok {
				to.(chan api.Event) <- e
			} else {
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
func (l *incarnation) expect(id string) <-chan api.Event {
	event := make(chan api.Event, 1)
	l.expected.Store(id, event)
	return event
}

func (l *incarnation) thaw() {
	l.thawed.Store(new(time.Now()))
	rig.Thaw(l.Process)
}

func (l *incarnation) exited() bool {
	select {
	case <-l.Exited():
		return true
	default:
		return false
	}
}
