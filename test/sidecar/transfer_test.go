package sidecar

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

func (n *node) killPlugin() {
	n.t.Helper()
	before := n.status().Transports[0]
	require.Positive(n.t, before.PID)
	require.NoError(n.t, syscall.Kill(before.PID, syscall.SIGKILL))
	testkit.Eventually(n.t, "the plugin's restart", func() bool {
		now := n.status().Transports[0]
		return now.State == "ready" && now.Restarts == before.Restarts+1
	})
}

func skipWithoutNIXL(t *testing.T) {
	t.Helper()
	probe := start(t, object{"transports": []object{{"name": "nixl", "optional": true}, {"name": "tcp"}}})
	testkit.Eventually(t, "the plugin's first start", func() bool { return probe.status().Transports[0].State != "starting" })
	if plugin := probe.status().Transports[0]; plugin.State == "down" && strings.Contains(plugin.Detail, "libnixl") {
		t.Skip("NIXL is not installed: ", plugin.Detail)
	}
}

func TestEachTransportSurvivesKills(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"shm", "tcp", "nixl"} {
		t.Run(transport, func(t *testing.T) {
			testbin.Build(t, "cmd/kvhaul-plugin-"+transport)
			if transport == "nixl" {
				skipWithoutNIXL(t)
			}
			producer, consumer := start(t, only(transport)), start(t, only(transport))
			assert.Equal(t, transport, move(producer, consumer, "first"))

			consumer.killPlugin()
			assert.Equal(t, transport, move(producer, consumer, "after the consumer's plugin"))

			ticket := producer.offer("across the producer's plugin")
			producer.killPlugin()
			assert.True(t, consumer.pull("across the producer's plugin", ticket).OK())
			assert.True(t, producer.event().OK())

			for _, n := range []*node{consumer, producer} {
				old := n.Client
				n.signal(syscall.SIGKILL)
				n.exitCode()
				n.start()
				_, err := old.Events(t.Context(), 0, 0)
				assert.Equal(t, api.Restarted, api.Code(err), err)
				assert.NotEqual(t, old.Incarnation(), n.Incarnation())
				assert.Equal(t, transport, move(producer, consumer, "after a sidecar"))
			}
		})
	}
}

func TestCalls(t *testing.T) {
	t.Parallel()
	ctx, producer, consumer := t.Context(), start(t, nil), start(t, nil)

	t.Run("a hold and its pull have one event", func(t *testing.T) {
		ticket := producer.offer("held")
		require.NoError(t, consumer.Hold(ctx, api.Hold{ID: "held", Tickets: []api.Ticket{ticket}}))
		assert.Equal(t, 1, consumer.status().Live.Holds)
		assert.True(t, consumer.pull("held", ticket).OK())
		assert.True(t, producer.event().OK())
		assert.Zero(t, consumer.status().Live)
	})

	t.Run("a hold times out as a pull", func(t *testing.T) {
		require.NoError(t, consumer.Hold(ctx, api.Hold{ID: "late", Tickets: []api.Ticket{producer.offer("late")}, TimeoutMS: 1}))
		e := consumer.event()
		assert.Equal(t, api.Event{Seq: e.Seq, ID: "late", Op: "pull", Status: "failed", Code: "timeout", Cause: e.Cause, InvalidBlocks: []int{}, Peers: e.Peers, MS: e.MS}, e)
		assert.Equal(t, "abandoned", producer.event().Code)
	})

	t.Run("no tokens is not all tokens", func(t *testing.T) {
		pattern.PoisonAll(consumer.Arena())
		require.NoError(t, consumer.Pull(ctx, api.Pull{ID: "none", Tickets: []api.Ticket{producer.offer("none")}, Blocks: targetBlocks, Tokens: new(0)}))
		assert.Equal(t, new(0), consumer.event().Bytes)
		assert.True(t, producer.event().OK())
		assert.True(t, consumer.untouched())
	})

	t.Run("some tokens", func(t *testing.T) {
		pattern.PoisonAll(consumer.Arena())
		part := pattern.Request{Seed: seed("part"), Blocks: []int{-1, 9, 4}, SkipTokens: 17, Tokens: 35}
		require.NoError(t, consumer.Pull(ctx, api.Pull{
			ID: "part", Tickets: []api.Ticket{producer.offer("part")}, Blocks: part.Blocks, SkipTokens: part.SkipTokens, Tokens: &part.Tokens,
		}))
		assert.Equal(t, new(layout(t).Bytes(part)), consumer.event().Bytes)
		assert.NoError(t, layout(t).Verify(consumer.Arena(), part))
		assert.True(t, producer.event().OK())
	})

	t.Run("a ticket written ahead of its offer", func(t *testing.T) {
		ticket := api.Ticket{Address: producer.status().Address, Key: strings.Repeat("5e", 16)}
		require.NoError(t, consumer.Pull(ctx, api.Pull{ID: "early", Tickets: []api.Ticket{ticket}, Blocks: targetBlocks}))
		_, err := producer.Offer(ctx, api.Offer{ID: "early", Blocks: sourceBlocks, Tokens: tokens, Key: ticket.Key})
		require.NoError(t, err)
		assert.True(t, consumer.event().OK())
		assert.True(t, producer.event().OK())
	})

	t.Run("any id can be cancelled", func(t *testing.T) {
		for _, id := range []string{".", "..", "a//b/", "/", "50%2F? #+", "请求\n\x00", strings.Repeat("é", 256)} {
			producer.offer(id)
			require.NoError(t, producer.Cancel(ctx, id))
			event := producer.event()
			assert.Equal(t, []string{id, "cancelled"}, []string{event.ID, event.Code})
		}
	})

	t.Run("an event comes again until it is acknowledged", func(t *testing.T) {
		producer.offer("again")
		require.NoError(t, producer.Cancel(ctx, "again"))
		first, err := producer.Events(ctx, producer.seq, waitLimit)
		require.NoError(t, err)
		_, err = producer.Offer(ctx, api.Offer{ID: "again", Blocks: sourceBlocks, Tokens: tokens})
		assert.Equal(t, api.Conflict, api.Code(err))
		assert.Equal(t, first, []api.Event{producer.event()})
		move(producer, consumer, "again")
	})
}
