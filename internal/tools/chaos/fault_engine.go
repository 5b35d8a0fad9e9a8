package chaos

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// replaceEngine returns when a new engine has attached to the target, and has poisoned the blocks
// that the victim had there. It calls meanwhile once the old one has died.
func (s *injection) replaceEngine(meanwhile func()) error {
	ctx, cancel := s.waitContext()
	defer cancel()
	l := s.target.incarnation.Load()
	l.engine.Load().die()
	meanwhile()
	if err := s.attach(ctx, l); err != nil {
		return err
	}
	<-s.victim.on(s.target).ended
	return nil
}

// killEngine leaves the consumer's plugin frozen until the new engine has written. On a producer the
// read then goes on from poison. On a consumer the rest of it lands in poison, unless the host fenced
// the plugin before it let that engine in.
func killEngine(s *injection) error { return s.replaceEngine(func() {}) }

// killEngineRacing has the read race with the new engine.
func killEngineRacing(s *injection) error {
	return s.replaceEngine(func() { rig.Thaw(s.consumer.plugin) })
}

func secondEngine(s *injection) error {
	ctx, cancel := s.waitContext()
	defer cancel()
	for _, n := range []*node{s.producer, s.consumer} {
		intruder, err := connectEngine(ctx, n.incarnation.Load())
		if err == nil {
			intruder.Close()
			return fmt.Errorf("%s let a second engine attach", n.name())
		}
		if api.Code(err) != api.Conflict {
			return fmt.Errorf("%s did not refuse a second engine as a conflict: %w", n.name(), err)
		}
	}
	return nil
}

// deafEngine reads none of the consumer's events for longer than a lease, while more pile up.
func deafEngine(s *injection) error {
	l := s.target.incarnation.Load()
	engine := l.engine.Load()
	engine.deaf.Lock()
	defer engine.deaf.Unlock()
	rig.Thaw(s.consumer.plugin)
	var unread []*request
	for range cacheRequests / 4 {
		if q := s.newRequest(s.route, 0, 1); q != nil {
			unread = append(unread, q)
		}
	}
	s.submitAll(unread)
	s.bystanders = append(s.bystanders, unread...)
	time.Sleep(time.Until(s.injectedAt.Add(s.Stall * 3 / 4)))
	l.thawed.Store(new(time.Now()))
	return nil
}
