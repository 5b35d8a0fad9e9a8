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
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// A node is a host, embedded or a sidecar, with an engine that takes its events as they come.
type node struct {
	hosttest.Calls
	*hosttest.Engine
	t       testing.TB
	config  host.Config
	log     func() string
	pumping sync.WaitGroup

	// One of these is set.
	embedded *host.Host
	sidecar  *rig.Host
}

var nodes atomic.Uint64

// open starts a host in this process, until the end of the test.
func open(t testing.TB, name string, options ...option) *node {
	t.Helper()
	config, log := configOf(t, name, options...), &testkit.Transcript{}
	config.Logger = hclog.New(&hclog.LoggerOptions{Output: log})
	h, err := host.Open(t.Context(), config)
	require.NoError(t, err)
	n := &node{Calls: h, t: t, config: config, log: log.String, embedded: h}
	n.run()

	t.Cleanup(func() {
		plugins := h.Status().Transports
		h.Drain(t.Context()) // which has ended by now
		n.pumping.Wait()
		n.CheckIdle()
		n.CheckPoison()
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
	layout, err := rig.Layout(n.config.Cache)
	require.NoError(n.t, err)
	layout = layout.WithPoison(byte(1 + nodes.Add(1)%255)) // unlike its peers', and never the zeros that the faulty plugin writes
	n.Engine = hosttest.NewEngine(n.t, n.config.Name, n.Calls, layout, n.config.Cache.BlockSize, rand.Perm(n.config.Cache.Blocks))
	n.Poison()

	n.pumping.Go(func() {
		for {
			e, err := n.Next(context.Background())
			if err != nil {
				return
			}
			n.End(e)
		}
	})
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

// works moves a new request, which must succeed at the first try.
func works(producer, consumer *node) {
	consumer.t.Helper()
	offer := producer.StartOffer()
	consumer.StartPull(offer).EndsOK()
	offer.EndsOK()
}

func awaitExit(t testing.TB, p *os.Process) {
	t.Helper()
	testkit.Eventually(t, "the process has ended", func() bool { return !procfs.Runs(p.Pid) })
}
