package chaos

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// An engine is the hosts of its ranks and stages.
type engine []*node

// A route is where requests go.
type route struct{ from, to engine }

func (r route) nodes() []*node { return slices.Concat(r.from, r.to) }

// A node is one rank's host, through all its incarnations.
type node struct {
	label       string
	cache       host.Cache
	log         rig.Valve
	incarnation atomic.Pointer[incarnation]

	// The rest belongs to the goroutine that injects faults.
	config     host.Config
	produces   bool
	plugin     *os.Process // the last one that was seen ready
	seen       time.Time   // and when
	oldPlugins []int       // the pids of earlier plugins, until an audit has seen them gone
	baseline   usage
	reloads    int
}

func (n *node) name() string { return n.label }

// neverKilled reports whether faults spare this host's process, so that whatever it leaks adds up.
func (n *node) neverKilled() bool {
	c := n.cache
	return c.TPSize > 1 && c.TPRank == 0 && c.PPRank == 0
}

func (n *node) hybrid() bool { return n.cache.Groups != nil }

// pick returns a producer and a consumer that reads from it, at random. If killable is set, both may
// be killed.
func (r route) pick(rng *rand.Rand, killable bool) (from, to *node) {
	for {
		from, to = r.from[rng.IntN(len(r.from))], r.to[rng.IntN(len(r.to))]
		spared := killable && (from.neverKilled() || to.neverKilled())
		if !spared && from.incarnation.Load().pools[0].layout.Overlaps(to.incarnation.Load().pools[0].layout) {
			return from, to
		}
	}
}

func (c *campaign) startCluster() error {
	prefill, decode := shapes(c.Seed)
	producers, consumers := c.addEngines("prefill", prefill), c.addEngines("decode", decode)
	for _, from := range producers {
		for _, to := range consumers {
			c.routes = append(c.routes, route{from, to})
		}
		for _, n := range from {
			n.produces = true
		}
	}
	// Only one host compares checksums, since they would hide a failure of the other safeguards.
	consumers[0][1].config.Checksum = true

	secret, err := c.newSecret()
	if err != nil {
		return err
	}
	var starts errgroup.Group
	for _, n := range c.nodes {
		n.config.SecretFile = secret
		starts.Go(func() error { return c.start(n) })
	}
	return starts.Wait()
}

func (c *campaign) addEngines(role string, shapes []shape) []engine {
	engines := make([]engine, len(shapes))
	for i, s := range shapes {
		for _, cache := range s.caches() {
			name := fmt.Sprintf("%s-%s-%d.%d", role, s.name, cache.PPRank, cache.TPRank)
			engines[i] = append(engines[i], &node{label: name, cache: cache, config: host.Config{
				Name: name, Listen: "127.0.0.1:0", Metrics: "127.0.0.1:0", Cache: cache, Transports: []host.Transport{c.Transport},
				// A lease shorter than the stall time can run out while nothing else does.
				Timeouts: host.Timeouts{Start: c.Start, Stall: c.Stall, Lease: c.Stall * 2 / 3, Pull: c.pullTimeout()},
			}})
		}
		c.nodes = append(c.nodes, engines[i]...)
	}
	return engines
}

// start gives n a new incarnation, on the address of the last one.
func (c *campaign) start(n *node) error {
	ctx, cancel := c.waitContext()
	defer cancel()
	h, err := rig.Serve(ctx, c.Program, c.dir, n.config, &n.log)
	if err != nil && ctx.Err() == nil && n.incarnation.Load() != nil {
		n.config.Listen = "127.0.0.1:0" // the kernel may have given the port to someone else
		h, err = rig.Serve(ctx, c.Program, c.dir, n.config, &n.log)
	}
	if err != nil {
		return err
	}
	n.config.Listen = h.Address
	l, err := c.newIncarnation(ctx, n, h)
	if err != nil {
		return errors.Join(fmt.Errorf("%s: %w", n.name(), err), h.Close())
	}
	n.incarnation.Store(l)
	_, err = c.findPlugin(n, 0)
	return err
}

// findPlugin waits until n has a plugin ready whose pid is not old, and reports whether it is
// another than last time.
func (c *campaign) findPlugin(n *node, old int) (replaced bool, err error) {
	ctx, cancel := c.waitContext()
	defer cancel()
	plugin, err := n.incarnation.Load().Plugin(ctx, old)
	if err != nil {
		return false, fmt.Errorf("%s has no working plugin: %w", n.name(), err)
	}
	last := n.plugin
	n.plugin, n.seen = plugin, time.Now()
	if last == nil {
		return false, nil
	}
	if replaced = last.Pid != plugin.Pid; replaced {
		n.oldPlugins = append(n.oldPlugins, last.Pid)
	}
	return replaced, last.Release()
}

// findPlugins waits until every host has a plugin ready. A producer's is never fenced on purpose,
// so unless it was the target, one that has been replaced has crashed by itself, as a backend may
// when its reader dies. That is a fault like any other, which its host has to contain.
func (c *campaign) findPlugins(target *node) error {
	for _, n := range c.nodes {
		lastSeen := n.seen
		replaced, err := c.findPlugin(n, 0)
		if err != nil {
			return err
		}
		if replaced && n.produces && n != target {
			c.tally.unprovokedCrash()
			c.classifier.fault(n, lastSeen.Add(-c.Stall))() // a host takes a while to notice a plugin that hangs
		}
	}
	return nil
}

// stopCluster shuts every host down as an operator would.
func (c *campaign) stopCluster() {
	ctx, cancel := c.waitContext()
	defer cancel()
	for _, n := range c.nodes {
		if l := n.incarnation.Load(); l != nil && !l.exited() {
			l.mayExit.Store(true)
			if err := l.Stop(ctx); err != nil {
				c.tally.broken(hostDeath, "%s did not shut down cleanly: %v: %s", n.name(), err, l.LastWords())
				l.Kill()
			}
		}
	}
	c.running.Wait()
	for _, n := range c.nodes {
		if n.plugin != nil {
			n.oldPlugins = append(n.oldPlugins, n.plugin.Pid)
			c.auditOldPlugins(n)
		}
	}
}
