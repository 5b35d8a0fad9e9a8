package chaos

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
)

// A Kind is one sort of fault.
type Kind struct {
	Name string
	// weight is its share of the faults. Those that must wait out a timeout are the rarer.
	weight int
	on     side
	// inject is called with the consumer's plugin frozen in mid-read. It returns when whatever it
	// broke has been repaired or replaced, or with a [cannot].
	inject func(*injection) error
}

// A side is what a fault targets: one of the victim's hosts, or only the victim itself.
type side int

const (
	onRequest side = iota
	onConsumer
	onProducer

	// These are added to one of the others.
	killsHost side = 4  // the host itself is killed
	harmless  side = 8  // the fault excuses no failure
	longRead  side = 16 // the victim is as large as the caches allow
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

	{"kill-producer-engine", 3, onProducer, killEngine},
	{"kill-consumer-engine", 2, onConsumer, killEngineRacing},
	{"kill-engine-frozen-read", 1, onConsumer, killEngine},
	{"second-engine", 1, onConsumer | harmless, secondEngine},
	{"deaf-engine", 1, onConsumer | harmless, deafEngine},

	{"reset-idle-streams", 2, onRequest, whenIdle(resetStreams)},
	{"reset-idle-channel", 2, onRequest, whenIdle(resetChannel)},
	{"reset-channel", 2, onRequest, resetChannel},
	{"slow-producer", 1, onProducer | longRead, slowProducer},
	{"firewall-consumer", 2, onConsumer, firewallConsumer},
	{"choke-transport", 1, onConsumer, chokeTransport},

	{"burst", 1, onRequest, burst},
	{"block-log", 1, onConsumer, blockLog},
	{"flood-ports", 1, onConsumer, floodPorts},
	{"remove-tmpdir", 1, onProducer, removeTempDir},

	{"reload-consumer", 2, onConsumer | harmless, reload},
	{"reload-producer", 2, onProducer | harmless, reload},
	{"refused-reload", 1, onConsumer | harmless, refusedReload},
	{"restart-consumer-plugin", 2, onConsumer | harmless, restartPlugin},
	{"restart-producer-plugin", 2, onProducer | harmless, restartPlugin},
	{"switch-transport", 1, onConsumer | harmless, switchTransport},
	{"rotate-secret", 1, onConsumer | harmless, rotateSecret},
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
