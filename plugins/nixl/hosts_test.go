package nixl_test

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
)

// This file has the two ends of a pull: a consumer in the test's process, and a
// producer in a child that can be killed.

type settings = map[string]string

// config returns a host of the given number of blocks, each 8 pieces of 32 KiB.
func config(t testing.TB, blocks int, env, options settings) host.Config {
	program := *pluginFlag
	if program == "" {
		program = testbin.Build(t, "cmd/kvhaul-plugin-nixl")
	}
	const patience = nixltest.Patience
	return host.Config{
		Listen:     "127.0.0.1:0",
		Cache:      host.Cache{Model: "test", DType: "bfloat16", Layers: 4, KVHeads: 8, HeadSize: 128, Blocks: blocks},
		Transports: []host.Transport{{Name: "nixl", Path: program, Env: env, Options: options}},
		Timeouts:   host.Timeouts{Start: patience, Pull: patience, Stall: patience, Lease: patience},
	}
}

// onDouble returns the options of a plugin that runs on the double.
func onDouble(t testing.TB, faults *nixltest.Faults) settings {
	params, err := json.Marshal(settings{"fault_file": faults.Path})
	require.NoError(t, err)
	return settings{"library": nixltest.Double(t), "params": string(params)}
}

// producerSide is the child. It fills and offers each request that it is sent,
// and answers an empty one with its status alone.
type producerSide struct {
	host   *host.Host
	layout *pattern.Layout
	offers int
}

type producerReply struct {
	Ticket host.Ticket
	Plugin host.TransportStatus
}

func (s *producerSide) open(c host.Config) (reply any, err error) {
	c.Logger = hclog.New(&hclog.LoggerOptions{Name: "producer", Level: hclog.Error})
	if s.layout, err = pattern.New(pattern.Cache(c.Cache)); err != nil {
		return nil, err
	}
	if s.host, err = host.Open(context.Background(), c); err != nil {
		return nil, err
	}
	return s.handle(pattern.Request{})
}

func (s *producerSide) handle(r pattern.Request) (any, error) {
	reply := producerReply{Plugin: s.host.Status().Transports[0]}
	if r.Tokens == 0 {
		return reply, nil
	}
	s.layout.Fill(s.host.Arena(), r)
	s.offers++
	var err error
	reply.Ticket, err = s.host.Offer(host.Offer{ID: strconv.Itoa(s.offers), Blocks: r.Blocks, Tokens: r.Tokens})
	return reply, err
}

type producer struct {
	child
	blocks int
}

func startProducer(t testing.TB, c host.Config) producer {
	t.Helper()
	p := producer{startChild(t, "producer", nil), c.Cache.Blocks}
	p.ask(t, c, new(producerReply))
	return p
}

// plugin waits until the producer's plugin is ready, and returns its status.
func (p producer) plugin(t testing.TB) host.TransportStatus {
	var reply producerReply
	nixltest.Eventually(t, "the producer's plugin", func() bool {
		p.ask(t, pattern.Request{}, &reply)
		return reply.Plugin.State == "ready"
	})
	return reply.Plugin
}

type consumer struct {
	*host.Host
	layout *pattern.Layout
	blocks int
}

func startConsumer(t testing.TB, c host.Config) consumer {
	t.Helper()
	c.Logger = hclog.New(&hclog.LoggerOptions{Name: "consumer", Level: hclog.Warn, Output: t.Output()})
	layout, err := pattern.New(pattern.Cache(c.Cache))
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
	var reply producerReply
	p.ask(t, r, &reply)
	pattern.PoisonAll(c.Arena())
	r.Blocks = to
	return pull{r, from, reply.Ticket}
}

func (c consumer) start(t testing.TB, p pull) {
	t.Helper()
	require.NoError(t, c.Pull(host.Pull{ID: pullID, Tickets: []host.Ticket{p.ticket}, Blocks: p.Blocks, Tokens: p.Tokens}))
}

func (c consumer) event(t testing.TB) host.Event {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*nixltest.Patience)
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
