package chaos

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

const (
	// A token takes 8 KiB. A fault's victim must be large enough to be caught in mid-read, and a
	// cache large enough that freed blocks stay unused for a while, which exposes late writes.
	victimTokens = 4096
	cacheTokens  = 7 * victimTokens / 2
)

// An engine is the hosts of its ranks.
type engine []*node

// A route is where requests go.
type route struct{ from, to engine }

func (r route) nodes() []*node { return slices.Concat(r.from, r.to) }

// A node is one rank's host, through all its incarnations.
type node struct {
	config      host.Config
	layout      *pattern.Layout
	incarnation atomic.Pointer[incarnation]

	// The rest belongs to the goroutine that injects faults.
	produces   bool
	plugin     *os.Process // the last one that was seen ready
	seen       time.Time   // and when
	oldPlugins []int       // the pids of earlier plugins, until an audit has seen them gone
	baseline   usage
}

func (n *node) name() string { return n.config.Name }

// neverKilled reports whether faults spare this host's process, so that whatever it leaks adds up.
func (n *node) neverKilled() bool { return n.config.Cache.TPSize > 1 && n.config.Cache.TPRank == 0 }

// pick returns one of the engine's hosts at random, and if killable is set, one that may be killed.
func (e engine) pick(rng *rand.Rand, killable bool) *node {
	for {
		if n := e[rng.IntN(len(e))]; !killable || !n.neverKilled() {
			return n
		}
	}
}

func (c *campaign) startCluster() error {
	byLayer, byBlock := []string{"layer", "kv", "block", "head", "token"}, []string{"block", "layer", "kv", "head", "token"}
	producers := []engine{c.addEngine("prefill-a", 2, 16, byLayer), c.addEngine("prefill-b", 1, 64, byBlock)}
	consumers := []engine{c.addEngine("decode-a", 2, 32, byBlock), c.addEngine("decode-b", 1, 16, byLayer)}
	for _, from := range producers {
		for _, to := range consumers {
			c.routes = append(c.routes, route{from, to})
		}
		for _, n := range from {
			n.produces = true
		}
	}

	var starts errgroup.Group
	for _, n := range c.nodes {
		starts.Go(func() (err error) {
			if n.layout, err = pattern.New(pattern.Cache(n.config.Cache)); err != nil {
				return err
			}
			if n.produces {
				n.layout = n.layout.WithPoison(^byte(pattern.PoisonByte))
			}
			return c.start(n)
		})
	}
	return starts.Wait()
}

func (c *campaign) addEngine(name string, ranks, blockSize int, order []string) (e engine) {
	for rank := range ranks {
		e = append(e, &node{config: host.Config{
			Name: fmt.Sprintf("%s%d", name, rank), Listen: "127.0.0.1:0",
			Cache: host.Cache{
				Model: "chaos", DType: "bfloat16", Layers: 4, KVHeads: 4, HeadSize: 128,
				Blocks: cacheTokens / blockSize, BlockSize: blockSize, Order: order, TPSize: ranks, TPRank: rank,
			},
			Transports: []host.Transport{c.Transport},
			// A lease shorter than the stall time can run out while nothing else does.
			Timeouts: host.Timeouts{Stall: c.Stall, Lease: c.Stall * 2 / 3, Pull: c.pullTimeout()},
		}})
	}
	c.nodes = append(c.nodes, e...)
	return e
}

// start gives n a new incarnation, on the address of the last one.
func (c *campaign) start(n *node) error {
	ctx, cancel := c.waitContext()
	defer cancel()
	h, err := rig.Start(ctx, c.Program, c.dir, n.config)
	if err != nil && ctx.Err() == nil && n.incarnation.Load() != nil {
		n.config.Listen = "127.0.0.1:0" // the kernel may have given the port to someone else
		h, err = rig.Start(ctx, c.Program, c.dir, n.config)
	}
	if err != nil {
		return err
	}
	n.config.Listen = h.Address
	n.incarnation.Store(c.newIncarnation(n, h))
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
