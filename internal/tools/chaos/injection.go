package chaos

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// catchTries is how many victims may finish too soon before a fault is injected regardless.
const catchTries = 8

// An injection is one fault, from catching its victim to the first request that works again.
type injection struct {
	*campaign
	kind Kind
	// The victim goes along route, and its read by consumer from producer is the one to be caught.
	route              route
	producer, consumer *node
	target             *node // one of those two, or nil
	victim             *request
}

// newInjection picks a fault's route and target. They depend on the seed alone.
func (c *campaign) newInjection(kind Kind, rng *rand.Rand) *injection {
	s := &injection{campaign: c, kind: kind, route: c.routes[rng.IntN(len(c.routes))]}
	killable := kind.on&killsHost != 0
	s.producer, s.consumer = s.route.from.pick(rng, killable), s.route.to.pick(rng, killable)
	if len(s.route.from) == len(s.route.to) { // then each rank reads only from the same rank
		s.producer = s.route.from[s.consumer.config.Cache.TPRank]
	}
	s.target = map[side]*node{onProducer: s.producer, onConsumer: s.consumer}[kind.on&^killsHost]
	return s
}

func (s *injection) run() error {
	began := time.Now()
	midRead, err := s.catchMidRead()
	if err != nil {
		return err
	}
	// With the consumer's plugin frozen, these are sure to be under way when the fault lands.
	bystanders := s.onEveryRoute(smallTokens)

	injectedAt := time.Now()
	repaired := s.classifier.fault(s.target, injectedAt)
	if err := s.kind.inject(s); err != nil {
		repaired()
		return err
	}
	s.victim.wait()
	for _, q := range bystanders {
		q.wait()
	}
	err = s.findPlugins(s.target)
	repaired()
	if err != nil {
		return err
	}
	if err := s.probe(s.route, smallTokens); err != nil {
		return err
	}

	pull := s.pull()
	s.tally.recordFault(s.kind, midRead, pull.event, max(pull.endedAt.Sub(injectedAt), 0), time.Since(injectedAt))
	s.classifier.judge(began.Add(-s.Stall))
	return nil
}

// catchMidRead starts a victim and leaves the consumer's plugin frozen. It reports whether the
// plugin froze before the read had finished.
func (s *injection) catchMidRead() (bool, error) {
	for try := 1; ; try++ {
		if s.victim = s.newRequest(s.route, 0, victimTokens); s.victim == nil {
			return false, errHostDown
		}
		// Keep the plugin frozen until the calls are made, so that the read cannot finish before we poll it.
		rig.Freeze(s.consumer.plugin)
		s.submit(s.victim)
		rig.Thaw(s.consumer.plugin)
		if caught := rig.Catch(s.consumer.plugin, 0, s.pull().progress, s.pull().ended) < 1; caught || try == catchTries {
			return caught, nil
		}
		rig.Thaw(s.consumer.plugin)
		s.victim.wait()
	}
}

func (s *injection) offer() *part { return s.victim.on(s.producer) }
func (s *injection) pull() *part  { return s.victim.on(s.consumer) }

// freezeOnlyTarget leaves the target's plugin frozen, and no other.
func (s *injection) freezeOnlyTarget() {
	if s.target != s.consumer {
		rig.Freeze(s.target.plugin)
		rig.Thaw(s.consumer.plugin)
	}
}

func (s *injection) awaitNewPlugin() error {
	_, err := s.findPlugin(s.target, s.target.plugin.Pid)
	return err
}

var errHostDown = errors.New("a host is down")

// probe makes requests until one ends ok. Each that does not is judged like any other.
func (c *campaign) probe(r route, tokens int) error {
	for began := time.Now(); ; time.Sleep(c.Stall / 10) {
		q := c.newRequest(r, 0, tokens)
		if q == nil {
			return errHostDown
		}
		if c.submit(q); q.wait() {
			return nil
		}
		if c.classifier.overdue(began, c.pullTimeout()) {
			l := q.pulls[slices.IndexFunc(q.pulls, func(l *part) bool { return !l.event.OK() })]
			return fmt.Errorf("pulls by %s failed for %s, the last as %s: %s", l.name(), c.pullTimeout(), l.event.Code, l.event.Cause)
		}
	}
}
