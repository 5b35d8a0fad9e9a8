// Package chaos checks kvhaul's promises on real hosts and plugins, by breaking them under load.
//
// Two prefill and two decode engines, one of each with a plain cache and one with a hybrid cache in
// two stages, move requests along all four routes between them. Faults are injected one at a time,
// most while a chosen request (the victim) is in mid-read. Every request has contents of its own, and
// blocks that no request owns hold poison, so the arenas themselves show a wrong byte or a late write.
package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// cancelGrace is how long a host lets a cancelled read go on before it fences the plugin.
const cancelGrace = time.Second

// DefaultStall is above cancelGrace, so that a fence for a cancel and one for missed pings are
// tested apart.
const DefaultStall = 1500 * time.Millisecond

// Options say what to run.
type Options struct {
	// Program is kvhaul itself, which is run as each host.
	Program   string
	Transport host.Transport
	// Faults is how many are injected. Seed decides their order and their targets.
	Faults int
	Seed   uint64
	// Kinds are the kinds of fault to draw from.
	Kinds []Kind
	// Stall is the hosts' stall time. Their other timeouts follow from it.
	Stall time.Duration
	// Start, unless 0, is the hosts' time for a plugin's start, and pulls get that much more.
	Start time.Duration

	// Progress is called after each fault, and Broken as soon as a promise is found broken.
	Progress func(faults int)
	Broken   func(what string)
}

// A campaign is one run.
type campaign struct {
	Options
	dir    string
	nodes  []*node
	routes []route

	tally      *tally
	classifier *classifier

	quiet    sync.RWMutex   // held to keep the steady load away
	requests atomic.Uint64  // how many have been made
	running  sync.WaitGroup // the goroutines that wait for an event, or for a host to exit
}

// waitTimeout bounds every wait for something that a host has promised: a pull's timeout, a fence,
// and as much again for a busy machine.
func (c *campaign) waitTimeout() time.Duration { return 2 * (c.pullTimeout() + launch.FenceTime) }

func (c *campaign) pullTimeout() time.Duration { return 8*c.Stall + c.Start }

// waitContext returns the context for one such wait. An interrupt does not end it: a campaign stops
// only between faults, so that its report stays accurate.
func (c *campaign) waitContext() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(context.Background())
	go func(began time.Time) {
		for !c.classifier.overdue(began, c.waitTimeout()) {
			select {
			case <-ctx.Done():
				return
			case <-time.After(c.Stall):
			}
		}
		cancel(fmt.Errorf("gave up after %s", time.Since(began).Round(time.Second)))
	}(time.Now())
	return ctx, func() { cancel(nil) }
}

// Run injects the faults and reports the results. It stops early if ctx ends or a host
// does not recover. An error means that the hosts could not be started.
func Run(ctx context.Context, o Options) (*Report, error) {
	dir, err := rig.NewDir("kvhaul-chaos-")
	if err != nil {
		return nil, err
	}
	c := &campaign{Options: o, dir: dir, tally: newTally(o)}
	c.classifier = newClassifier(c.tally, o.Stall)
	if err := c.startCluster(); err != nil {
		c.stopCluster()
		c.classifier.close()
		return nil, errors.Join(err, os.RemoveAll(dir))
	}

	began := time.Now()
	if err := c.run(ctx); err != nil {
		c.tally.broken(unrecovered, "%v", err)
	}
	c.stopCluster()
	c.auditFiles()
	c.classifier.close()

	report := c.tally.report(time.Since(began))
	if !report.Kept() {
		report.Logs = dir
		return report, nil
	}
	return report, os.RemoveAll(dir)
}

func (c *campaign) run(ctx context.Context) error {
	if err := c.warmUp(); err != nil {
		return fmt.Errorf("before any fault, %w", err)
	}
	stopLoad := c.startLoad()
	defer stopLoad()

	rng := rand.New(rand.NewPCG(c.Seed, 0))
	done := 0
	for _, kind := range drawFaults(c.Kinds, 2*c.Faults, rng) { // the spare ones stand in for any that are skipped
		if ctx.Err() != nil || done == c.Faults {
			break
		}
		s := c.newInjection(kind, rng)
		err := s.run()
		if reason, ok := errors.AsType[cannot](err); ok {
			c.tally.skipped(kind, reason)
			continue
		}
		if done++; err != nil {
			return fmt.Errorf("after fault %d (%s, %s to %s), %w", done, kind.Name, s.producer.name(), s.consumer.name(), err)
		}
		if done%auditEvery == 0 {
			c.auditProcesses()
		}
		c.Progress(done)
	}
	stopLoad()
	c.auditProcesses()
	c.auditRequests()
	return nil
}
