package chaos

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// An incarnation is one process of a host, and its arena.
type incarnation struct {
	*rig.Host
	node    *node
	pools   []*pool // one for each group
	engine  atomic.Pointer[attachment]
	mayExit atomic.Bool               // we have killed it or asked it to stop
	thawed  atomic.Pointer[time.Time] // when we last resumed it after a freeze, or our reading of its events
}

func (c *campaign) newIncarnation(ctx context.Context, n *node, h *rig.Host) (*incarnation, error) {
	status, err := h.Status(ctx)
	if err != nil {
		return nil, err
	}
	layouts, err := rig.Layouts(n.config.Cache, status.Groups)
	if err != nil {
		return nil, err
	}
	l := &incarnation{Host: h, node: n}
	if err := c.attach(ctx, l); err != nil {
		return nil, err
	}
	for _, layout := range layouts {
		if n.produces {
			layout = layout.WithPoison(^byte(pattern.PoisonByte))
		}
		l.pools = append(l.pools, newPool(layout, h.Arena(), func(err error) {
			c.tally.broken(lateWrite, "a block of %s was written while no request owned it: %v", n.name(), err)
		}))
	}
	c.running.Go(func() {
		<-h.Exited()
		if !l.mayExit.Load() {
			c.tally.broken(hostDeath, "%s died: %s", n.name(), h.LastWords())
		}
		for _, p := range l.pools {
			p.close()
		}
		_ = h.Close() // unmapping what was mapped does not fail
	})
	return l, nil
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
