package e2e

import (
	"context"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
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
	n := &node{calls: sidecarCalls{h, t}, t: t, config: config, log: h.Log, sidecar: h}
	n.run()
	t.Cleanup(func() {
		h.Kill()
		n.pumping.Wait()
		n.checkPoison()
	})
	return n
}

// killWhole ends a sidecar as a power cut would, and waits until its plugin is gone too.
func (n *node) killWhole() {
	plugin := n.plugin()
	n.sidecar.Kill()
	awaitExit(n.t, plugin)
}

type sidecarCalls struct {
	*rig.Host
	t testing.TB
}

func (s sidecarCalls) Offer(o host.Offer) (host.Ticket, error) {
	return s.Host.Offer(s.t.Context(), api.Offer{ID: o.ID, Blocks: o.Blocks, Tokens: o.Tokens, SkipTokens: o.SkipTokens, Key: o.Key})
}

func (s sidecarCalls) Hold(h host.Hold) error {
	return s.Host.Hold(s.t.Context(), api.Hold{ID: h.ID, Tickets: h.Tickets})
}

func (s sidecarCalls) Pull(p host.Pull) error {
	return s.Host.Pull(s.t.Context(), api.Pull{ID: p.ID, Tickets: p.Tickets, Blocks: p.Blocks, Tokens: &p.Tokens, SkipTokens: p.SkipTokens})
}

func (s sidecarCalls) Cancel(id string) { require.NoError(s.t, s.Host.Cancel(s.t.Context(), id)) }

func (s sidecarCalls) Status() host.Status {
	status, err := s.Host.Status(s.t.Context())
	require.NoError(s.t, err)
	return status
}

func (s sidecarCalls) Next(context.Context) (host.Event, error) {
	e, ok := <-s.Endings()
	if !ok {
		return host.Event{}, host.ErrShutdown
	}
	event := host.Event{ID: e.ID, Op: e.Op, Code: host.Code(e.Code), Cause: e.Cause, Transport: e.Transport, InvalidBlocks: e.InvalidBlocks}
	if e.Bytes != nil {
		event.Bytes = *e.Bytes
	}
	return event, nil
}
