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
	bystanders         []*request

	midRead    bool
	injectedAt time.Time
	// undo ends what a fault keeps up until the next request has worked.
	undo func()
}

// A cannot says why a fault could not be injected on this machine or transport.
type cannot struct{ error }

// newInjection picks a fault's route and target. They depend on the seed alone.
func (c *campaign) newInjection(kind Kind, rng *rand.Rand) *injection {
	// The first route, which is the one between hybrids, is picked twice as often as another.
	s := &injection{campaign: c, kind: kind, route: c.routes[rng.IntN(len(c.routes)+1)%len(c.routes)], undo: func() {}}
	s.producer, s.consumer = s.route.pick(rng, kind.on&killsHost != 0)
	s.target = map[side]*node{onProducer: s.producer, onConsumer: s.consumer}[kind.on&(onProducer|onConsumer)]
	return s
}

func (s *injection) run() (err error) {
	began := time.Now()
	for _, r := range s.routes {
		if q := s.newRequest(r, 0, smallTokens); q != nil {
			s.bystanders = append(s.bystanders, q)
		}
	}
	s.midRead, err = s.catchMidRead()
	// With the consumer's plugin frozen, these are sure to be under way when the fault lands.
	if s.submitAll(s.bystanders); err != nil {
		return err
	}

	defer func() { s.undo() }()
	if err := s.breakAndRepair(); err != nil {
		return err
	}
	if err := s.probe(s.route, smallTokens); err != nil {
		return err
	}

	pull := s.pull()
	s.tally.recordFault(s.kind, s.midRead, pull.event, max(pull.endedAt.Sub(s.injectedAt), 0), time.Since(s.injectedAt))
	s.classifier.judge(began.Add(-s.Stall))
	return nil
}

func (s *injection) breakAndRepair() error {
	broken := s.target
	if s.kind.on&harmless != 0 {
		broken = nil
		// A change may take as long as a plugin's start, and a host would fence one that stayed frozen that long.
		plugin := s.consumer.plugin
		defer time.AfterFunc(s.Stall/3, func() { rig.Thaw(plugin) }).Stop()
	}
	s.injectedAt = time.Now()
	defer s.classifier.fault(broken, s.injectedAt)()
	err := s.kind.inject(s)
	rig.Thaw(s.consumer.plugin) // a fault that could not be injected has left it frozen
	s.awaitRequests()
	if err != nil {
		return err
	}
	return s.findPlugins(broken)
}

func (s *injection) awaitRequests() {
	s.victim.wait()
	for _, q := range s.bystanders {
		q.wait()
	}
}

// catchMidRead starts a victim and leaves the consumer's plugin frozen. It reports whether the
// plugin froze before the read had finished.
func (s *injection) catchMidRead() (bool, error) {
	tokens := victimTokens
	if s.kind.on&longRead != 0 {
		tokens = cacheTokens - victimTokens
	}
	for try := 1; ; try++ {
		if s.victim = s.newRequest(s.route, 0, tokens); s.victim == nil {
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
