package nixl_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
)

// This file has the two ends of a pull: a consumer in the test's process, and a
// producer in a sidecar that can be killed.

type settings = map[string]string

// program returns one of the programs under cmd/.
func program(t testing.TB, name string) string {
	if *binDir != "" {
		return filepath.Join(*binDir, name)
	}
	return testbin.Build(t, "cmd/"+name)
}

// config returns a host of the given number of blocks, each 8 pieces of 32 KiB.
func config(t testing.TB, blocks int, env, options settings) host.Config {
	const limit = nixltest.Timeout
	return host.Config{
		Listen:     "127.0.0.1:0",
		Cache:      host.Cache{Model: "test", DType: "bfloat16", Layers: 4, KVHeads: 8, HeadSize: 128, Blocks: blocks},
		Transports: []host.Transport{{Name: "nixl", Path: program(t, "kvhaul-plugin-nixl"), Env: env, Options: options}},
		Timeouts:   host.Timeouts{Start: limit, Pull: limit, Stall: limit, Lease: limit},
	}
}

// onDouble returns the options of a plugin that runs on the double.
func onDouble(t testing.TB, faults *nixltest.Faults) settings {
	params, err := json.Marshal(settings{"fault_file": faults.Path})
	require.NoError(t, err)
	return settings{"library": nixltest.Double(t), "params": string(params)}
}

type producer struct {
	*rig.Host
	layout *pattern.Layout
	blocks int
}

func startProducer(t testing.TB, c host.Config) producer {
	t.Helper()
	c.Name = "producer"
	layout, err := rig.Layout(c.Cache)
	require.NoError(t, err)
	return producer{hosttest.Start(t, program(t, "kvhaul"), hosttest.Dir(t), c), layout, c.Cache.Blocks}
}

// pluginPID waits until the producer's plugin is ready.
func (p producer) pluginPID(t testing.TB) int {
	ctx, cancel := context.WithTimeout(t.Context(), nixltest.Timeout)
	defer cancel()
	plugin, err := p.Plugin(ctx, 0)
	require.NoError(t, err)
	return plugin.Pid
}

type consumer struct {
	*host.Host
	layout *pattern.Layout
	blocks int
}

func startConsumer(t testing.TB, c host.Config) consumer {
	t.Helper()
	c.Logger = hclog.New(&hclog.LoggerOptions{Name: "consumer", Level: hclog.Warn, Output: t.Output()})
	layout, err := rig.Layout(c.Cache)
	require.NoError(t, err)
	h, err := host.Open(t.Context(), c)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, h.Close()) })
	return consumer{h, layout, c.Cache.Blocks}
}

// plugin waits until the consumer's plugin is ready, and returns its status.
func (c consumer) plugin(t testing.TB) (status host.TransportStatus) {
	nixltest.Eventually(t, "the consumer's plugin", func() bool {
		status = c.Status().Transports[0]
		return status.State == "ready"
	})
	return status
}

// awaitRoute returns the plugin's line in the status, once that names a route.
func (c consumer) awaitRoute(t testing.TB) string {
	nixltest.Eventually(t, "a route in the status", func() bool { return strings.Contains(c.plugin(t).Detail, "reads over") })
	return c.plugin(t).Detail
}

// A pull is a request that has been offered. The consumer's copy is Request.
type pull struct {
	pattern.Request
	from   []int
	ticket host.Ticket
}

const pullID = "pull"

// offer has the producer offer tokens in random blocks, and poisons the consumer's arena.
func (c consumer) offer(t testing.TB, p producer, tokens int) pull {
	n := c.layout.BlocksFor(tokens)
	return c.offerBlocks(t, p, tokens, rand.Perm(p.blocks)[:n], rand.Perm(c.blocks)[:n])
}

func (c consumer) offerBlocks(t testing.TB, p producer, tokens int, from, to []int) pull {
	r := pattern.Request{Seed: rand.Uint64(), Tokens: tokens, Blocks: from}
	p.layout.Fill(p.Arena(), r)
	ticket, err := p.Offer(t.Context(), api.Offer{ID: fmt.Sprint(r.Seed), Blocks: from, Tokens: tokens})
	require.NoError(t, err)
	pattern.PoisonAll(c.Arena())
	r.Blocks = to
	return pull{r, from, ticket}
}

func (c consumer) start(t testing.TB, p pull) {
	t.Helper()
	require.NoError(t, c.Pull(host.Pull{ID: pullID, Tickets: []host.Ticket{p.ticket}, Blocks: p.Blocks, Tokens: p.Tokens}))
}

func (c consumer) event(t testing.TB) host.Event {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*nixltest.Timeout)
	defer cancel()
	event, err := c.Next(ctx)
	require.NoError(t, err)
	return event
}

// verify checks that a pull ended ok, with its own bytes right and no others written.
func (c consumer) verify(t testing.TB, p pull, event host.Event) {
	t.Helper()
	require.True(t, event.OK(), "%s: %s", event.Code, event.Cause)
	require.NoError(t, c.layout.Verify(c.Arena(), p.Request))
	c.layout.Poison(c.Arena(), p.Request)
	c.requireUntouched(t)
}

func (c consumer) requireUntouched(t testing.TB) {
	t.Helper()
	require.Equal(t, -1, pattern.FirstUnpoisoned(c.Arena()), "the offset of a byte that should not have been written")
}

// pullOK makes a whole pull and verifies it.
func (c consumer) pullOK(t testing.TB, from producer, tokens int) host.Event {
	t.Helper()
	p := c.offer(t, from, tokens)
	c.start(t, p)
	event := c.event(t)
	c.verify(t, p, event)
	return event
}

// freeze stops a process, and returns once none of its threads runs.
func freeze(t testing.TB, pid int) {
	t.Helper()
	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	nixltest.Eventually(t, "the process to stop", func() bool { return procfs.Frozen(pid) })
}
