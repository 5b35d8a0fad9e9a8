package e2e

import (
	"context"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// calls is the part of host.Host that a sidecar has too.
type calls interface {
	Arena() []byte
	Offer(host.Offer) (host.Ticket, error)
	Hold(host.Hold) error
	Pull(host.Pull) error
	Cancel(id string)
	Next(context.Context) (host.Event, error)
	Status() host.Status
}

// A node is a host and its engine. Its blocks hold poison unless a request owns them.
type node struct {
	calls
	t       testing.TB
	config  host.Config
	layout  *pattern.Layout
	log     func() string
	pumping sync.WaitGroup

	// One of these is set.
	embedded *host.Host
	sidecar  *rig.Host

	mu   sync.Mutex
	free []int
	live map[string]*request
}

var nodes atomic.Uint64

// open starts a host in this process, until the end of the test.
func open(t testing.TB, name string, options ...option) *node {
	t.Helper()
	config, log := configOf(t, name, options...), &testkit.Transcript{}
	config.Logger = hclog.New(&hclog.LoggerOptions{Output: log})
	h, err := host.Open(t.Context(), config)
	require.NoError(t, err)
	n := &node{calls: h, t: t, config: config, log: log.String, embedded: h}
	n.run()

	t.Cleanup(func() {
		plugins := h.Status().Transports
		h.Drain(t.Context()) // which has ended by now
		n.pumping.Wait()
		assert.Empty(t, n.live, "requests of %s had no event", name)
		n.checkPoison()
		assert.NoError(t, h.Close())
		for _, p := range plugins {
			assert.False(t, p.PID != 0 && procfs.Runs(p.PID), "a plugin of %s outlived it", name)
		}
		if t.Failed() {
			t.Logf("the log of %s:\n%.4000s", name, log)
		}
	})
	return n
}

// paused opens a host whose reads stop after their first slice, until the test sets another fault.
func paused(t testing.TB, transport string, options ...option) (*node, *faulty.Plugin) {
	faults := faulty.New(t, transport, faulty.Pause)
	return open(t, "consumer", append(options, onFaulty(faults))...), faults
}

// run poisons the arena and starts to take the host's events.
func (n *node) run() {
	var err error
	n.layout, err = rig.Layout(n.config.Cache)
	require.NoError(n.t, err)
	n.layout = n.layout.WithPoison(byte(1 + nodes.Add(1)%255)) // unlike its peers', and never the zeros that the faulty plugin writes
	n.free, n.live = rand.Perm(n.config.Cache.Blocks), map[string]*request{}
	n.layout.Poison(n.Arena(), n.layout.Whole(n.free))

	n.pumping.Go(func() {
		for {
			e, err := n.Next(context.Background())
			if err != nil {
				return
			}
			n.end(e)
		}
	})
}

// checkPoison checks the blocks that no request owns, once the host gives no more events.
func (n *node) checkPoison() {
	assert.NoError(n.t, n.layout.VerifyPoison(n.Arena(), n.layout.Whole(n.free)), "a byte of %s was written that no live request owned", n.config.Name)
}

// plugin returns the host's first plugin, once that is ready.
func (n *node) plugin() *os.Process { return n.pluginAfter(&os.Process{}) }

// pluginAfter returns the plugin that replaces old.
func (n *node) pluginAfter(old *os.Process) *os.Process {
	n.t.Helper()
	var s host.TransportStatus
	testkit.Eventually(n.t, "a plugin is ready", func() bool {
		s = n.Status().Transports[0]
		return s.State == "ready" && s.PID != old.Pid
	})
	p, err := os.FindProcess(s.PID)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { assert.NoError(n.t, p.Release()) })
	return p
}

// count returns the sum of a counter of an embedded host.
func (n *node) count(metric string) (sum int) {
	registry := prometheus.NewRegistry()
	require.NoError(n.t, registry.Register(n.embedded.Metrics()))
	families, err := registry.Gather()
	require.NoError(n.t, err)
	for _, family := range families {
		if family.GetName() == metric {
			for _, m := range family.Metric {
				sum += int(m.GetCounter().GetValue())
			}
			return sum
		}
	}
	require.FailNow(n.t, "there is no metric "+metric)
	return 0
}
