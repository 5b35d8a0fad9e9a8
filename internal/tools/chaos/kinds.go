package chaos

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"

	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// A Kind is one sort of fault.
type Kind struct {
	Name string
	// weight is its share of the faults. Those that must wait out a timeout are the rarer.
	weight int
	on     side
	// inject is called with the consumer's plugin frozen in mid-read. It returns when whatever it
	// broke has been repaired or replaced.
	inject func(*injection) error
}

// A side is what a fault targets: one of the victim's hosts, or only the victim itself.
type side int

const (
	onRequest side = iota
	onConsumer
	onProducer

	killsHost side = 4 // added to one of the others, if the host itself is killed
)

var kinds = []Kind{
	{"kill-consumer-plugin", 3, onConsumer, crashPlugin(syscall.SIGKILL)},
	{"segv-consumer-plugin", 3, onConsumer, crashPlugin(syscall.SIGSEGV)},
	{"freeze-consumer-plugin", 1, onConsumer, freezePlugin},
	{"kill-producer-plugin", 3, onProducer, crashPlugin(syscall.SIGKILL)},
	{"segv-producer-plugin", 3, onProducer, crashPlugin(syscall.SIGSEGV)},
	{"freeze-producer-plugin", 1, onProducer, freezePlugin},
	{"kill-consumer-host", 2, onConsumer | killsHost, killHost},
	{"kill-producer-host", 3, onProducer | killsHost, killHost},
	{"freeze-producer-host", 1, onProducer, freezeProducerHost},
	{"cancel-pull", 3, onRequest, cancelPull},
	{"cancel-offer", 4, onRequest, cancelOffer},
	{"cancel-frozen-consumer", 1, onConsumer, cancelFrozen},
	{"cancel-frozen-producer", 1, onProducer, cancelFrozen},
	{"expire-lease", 1, onConsumer, expireLease},
}

// KindNames lists the kinds of fault.
func KindNames() (names []string) {
	for _, k := range kinds {
		names = append(names, k.Name)
	}
	return names
}

// Kinds returns the kinds with the given names, or all of them if there are none.
func Kinds(names ...string) ([]Kind, error) {
	for _, name := range names {
		if !slices.Contains(KindNames(), name) {
			return nil, fmt.Errorf("unknown fault %q: the faults are %s", name, strings.Join(KindNames(), ", "))
		}
	}
	return slices.DeleteFunc(slices.Clone(kinds), func(k Kind) bool {
		return len(names) > 0 && !slices.Contains(names, k.Name)
	}), nil
}

// drawFaults returns a random sequence of n faults. It starts with one of each kind, so that a short run
// misses none, and continues with shuffled batches that hold each kind by its weight.
func drawFaults(from []Kind, n int, rng *rand.Rand) (dealt []Kind) {
	add := func(deck []Kind) {
		rng.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		dealt = append(dealt, deck...)
	}
	add(slices.Clone(from))
	for first := 1; len(dealt) < n; first = 0 {
		var deck []Kind
		for _, k := range from {
			deck = append(deck, slices.Repeat([]Kind{k}, k.weight-first)...)
		}
		add(deck)
	}
	return dealt[:n]
}

func crashPlugin(signal syscall.Signal) func(*injection) error {
	return func(s *injection) error {
		_ = s.target.plugin.Signal(signal) // one that has died already is as good
		rig.Thaw(s.consumer.plugin)
		return s.awaitNewPlugin()
	}
}

func freezePlugin(s *injection) error {
	s.freezeOnlyTarget()
	return s.awaitNewPlugin()
}

func killHost(s *injection) error {
	l := s.target.incarnation.Load()
	l.mayExit.Store(true)
	l.Kill()
	rig.Thaw(s.consumer.plugin)
	s.victim.wait()
	return s.start(s.target)
}

// freezeProducerHost is also what a network that drops everything looks like.
func freezeProducerHost(s *injection) error {
	host := s.target.incarnation.Load()
	rig.Freeze(host.Process)
	s.freezeOnlyTarget()
	<-s.pull().ended
	rig.Thaw(s.target.plugin)
	host.thaw()
	return nil
}

func cancelPull(s *injection) error {
	s.cancel(s.victim, s.pull())
	rig.Thaw(s.consumer.plugin)
	return nil
}

// cancelOffer lets the read go on from blocks that the producer has taken back and poisoned.
// Only the confirm keeps the pull from ending ok.
func cancelOffer(s *injection) error {
	s.cancel(s.victim, s.offer())
	<-s.offer().ended
	rig.Thaw(s.consumer.plugin)
	return nil
}

// cancelFrozen thaws a plugin after the cancelled pull's event. Unless the read has really been
// stopped, or fenced, the rest of it then lands in poison.
func cancelFrozen(s *injection) error {
	s.freezeOnlyTarget()
	s.cancel(s.victim, s.pull())
	<-s.pull().ended
	rig.Thaw(s.target.plugin)
	return nil
}

// expireLease has the effect of cancelOffer, by freezing the consumer so that it cannot renew.
func expireLease(s *injection) error {
	host := s.target.incarnation.Load()
	rig.Freeze(host.Process)
	<-s.offer().ended
	rig.Thaw(s.consumer.plugin)
	host.thaw()
	return nil
}
