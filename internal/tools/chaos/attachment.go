package chaos

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/sidecar/client"
)

// An attachment is one life of the engine that uses a host. To the host it has died once its
// connection is closed.
type attachment struct {
	*client.Client
	expected sync.Map   // a live request's id to the channel that takes its event
	deaf     sync.Mutex // held while it reads no events

	life     context.Context
	die      func()
	replaced chan struct{} // closed when the next has been let in, and owns every block
}

func connectEngine(ctx context.Context, l *incarnation) (*client.Client, error) {
	engine, err := client.Connect(ctx, l.Socket)
	if err != nil {
		return nil, err
	}
	if err := engine.Attach(ctx, "chaos"); err != nil {
		engine.Close()
		return nil, err
	}
	return engine, nil
}

// attach gives a host a new engine. Any earlier one has died, which the host may take a moment to see.
func (c *campaign) attach(ctx context.Context, l *incarnation) error {
	engine, err := connectEngine(ctx, l)
	for api.Code(err) == api.Conflict && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
		engine, err = connectEngine(ctx, l)
	}
	if err != nil {
		return fmt.Errorf("no engine can attach to %s: %w", l.node.name(), err)
	}
	life, end := context.WithCancel(context.Background())
	a := &attachment{Client: engine, life: life, replaced: make(chan struct{})}
	a.die = sync.OnceFunc(func() {
		end()
		engine.Close()
	})
	c.running.Go(func() { c.readEvents(l, a) })
	if last := l.engine.Swap(a); last != nil {
		close(last.replaced)
	}
	return nil
}

// readEvents hands each event to its request, until the engine or its host has died.
func (c *campaign) readEvents(l *incarnation, a *attachment) {
	defer a.die()
	for seq := uint64(0); a.life.Err() == nil && !l.exited(); {
		events, err := a.Events(a.life, seq, 10*time.Second)
		if err != nil {
			time.Sleep(5 * time.Millisecond)
		}
		a.deaf.Lock()
		for _, e := range events {
			if seq++; e.Seq != seq {
				c.tally.broken(missingEvent, "%s gave event %d where %d was due", l.node.name(), e.Seq, seq)
				seq = e.Seq
			}
			if to, ok := a.expected.LoadAndDelete(e.ID); ok {
				to.(chan api.Event) <- e
			} else {
				c.tally.broken(duplicateEvent, "%s ended %s, which was no live request of this engine: %+v", l.node.name(), e.ID, e)
			}
		}
		a.deaf.Unlock()
	}
}

// expect returns where the event of the request id will come.
func (a *attachment) expect(id string) <-chan api.Event {
	event := make(chan api.Event, 1)
	a.expected.Store(id, event)
	return event
}
