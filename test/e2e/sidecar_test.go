package e2e

import (
	"path/filepath"
	"testing"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// spawn starts a host as a process of its own, until the end of the test.
func spawn(t testing.TB, name string, options ...option) *node {
	t.Helper()
	return spawnIn(t, hosttest.Dir(t), configOf(t, name, options...))
}

// respawn starts another host on the socket and port of n, which has ended.
func (n *node) respawn(options ...option) *node {
	n.t.Helper()
	config := n.config
	config.Listen = n.sidecar.Address
	for _, o := range options {
		o(n.t, &config)
	}
	return spawnIn(n.t, filepath.Dir(n.sidecar.Socket), config)
}

func spawnIn(t testing.TB, dir string, config host.Config) *node {
	t.Helper()
	h := hosttest.Start(t, testbin.Build(t, "cmd/kvhaul"), dir, config)
	n := &node{Calls: hosttest.Over(t, h), t: t, config: config, log: h.Log, sidecar: h}
	n.run()
	t.Cleanup(func() {
		h.Kill()
		n.pumping.Wait()
		n.CheckPoison()
	})
	return n
}

// killWhole ends a sidecar as a power cut would, and waits until its plugin is gone too.
func (n *node) killWhole() {
	plugin := n.plugin()
	n.sidecar.Kill()
	awaitExit(n.t, plugin)
}
