package sidecar

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// follow opens an empty offer, and starts a pull of it.
func follow(producer, consumer *node) {
	t := producer.t
	ticket, err := producer.Offer(t.Context(), api.Offer{ID: "r", Open: true})
	require.NoError(t, err)
	pattern.PoisonAll(consumer.Arena())
	require.NoError(t, consumer.Pull(t.Context(), api.Pull{ID: "r", Tickets: []api.Ticket{ticket}, Blocks: targetBlocks}))
}

// grow writes the tokens up to end, and no later ones, and offers them.
func (n *node) grow(end int) {
	layout(n.t).Fill(n.Arena(), pattern.Request{Seed: seed("r"), Blocks: sourceBlocks, Tokens: end})
	require.NoError(n.t, n.Extend(n.t.Context(), api.Offer{ID: "r", Blocks: sourceBlocks, Tokens: end, Open: end < tokens}))
}

func (n *node) holds(end int) bool {
	return layout(n.t).Verify(n.Arena(), pattern.Request{Seed: seed("r"), Blocks: targetBlocks, Tokens: end}) == nil
}

func TestAnOpenOfferIsReadAsItGrows(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"shm", "tcp"} {
		settings := object{"transports": []string{transport}, "checksum": true}
		producer, consumer := start(t, settings), start(t, settings)
		follow(producer, consumer)
		for _, end := range []int{5, 5, 16, 35} {
			producer.grow(end)
			testkit.Eventually(t, "the round", func() bool { return consumer.holds(end) && consumer.requests()[0].Phase == "following" })
			require.NoError(t, producer.RestartTransport(t.Context(), transport))
			producer.reload(object{"name": strings.Repeat("p", end)}) // which breaks the link
		}
		assert.Equal(t, "open", producer.requests()[0].Phase)
		producer.grow(tokens)
		event := consumer.event()
		require.True(t, event.OK(), "%+v", event)
		assert.Equal(t, 61440, *event.Bytes)
		assert.True(t, consumer.holds(tokens))
		assert.True(t, producer.event().OK())
	}
}

func TestTheStallTimeDoesNotRunWhileAnOfferIsAwaited(t *testing.T) {
	t.Parallel()
	const stall = 2 * time.Second
	settings := object{"timeouts": object{"stall": stall.String(), "pull": "1m"}}
	producer, consumer := start(t, settings), start(t, settings)
	early := api.Ticket{Address: producer.status().Address, Key: strings.Repeat("a", 32)}
	// A hold for an offer that never comes, and with no wait of its own, fails after the stall time.
	awaitStallTime := func() {
		never := api.Ticket{Address: early.Address, Key: strings.Repeat("b", 32)}
		require.NoError(t, consumer.Hold(t.Context(), api.Hold{ID: "control", Tickets: []api.Ticket{never}}))
		require.Equal(t, "control", consumer.event().ID)
	}
	require.NoError(t, consumer.Hold(t.Context(), api.Hold{ID: "r", Tickets: []api.Ticket{early}}))
	require.NoError(t, consumer.Pull(t.Context(), api.Pull{ID: "r", Tickets: []api.Ticket{early}, Blocks: targetBlocks, OfferWaitMS: 60_000}))
	awaitStallTime()
	_, err := producer.Offer(t.Context(), api.Offer{ID: "r", Key: early.Key, Open: true})
	require.NoError(t, err)
	producer.grow(7)
	awaitStallTime()
	producer.grow(tokens)
	event := consumer.event()
	assert.True(t, event.OK() && consumer.holds(tokens), "%+v", event)

	err = consumer.Hold(t.Context(), api.Hold{ID: "s", Tickets: []api.Ticket{early}, OfferWaitMS: 30*24*3600_000 + 1})
	assert.ErrorContains(t, err, "must be from 0 to 720h")
}

func TestEitherSideCanEndAnOpenOffer(t *testing.T) {
	t.Parallel()
	// With these timeouts no renewal comes in time to bring the news.
	settings := object{"timeouts": object{"stall": "1h", "pull": "1h", "lease": "1h"}}
	producer, consumer := start(t, settings), start(t, settings)
	for canceller, want := range map[*node][]string{producer: {"cancelled", "lease_expired"}, consumer: {"abandoned", "cancelled"}} {
		follow(producer, consumer)
		producer.grow(20)
		testkit.Eventually(t, "the first round", func() bool { return consumer.holds(20) })
		require.NoError(t, canceller.Cancel(t.Context(), "r"))
		assert.Equal(t, want, []string{producer.event().Code, consumer.event().Code})
		assert.Equal(t, api.Conflict, api.Code(producer.Extend(t.Context(), api.Offer{ID: "r", Blocks: sourceBlocks, Tokens: tokens})))
	}
}

func TestAnOfferOnlyGrows(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, nil), start(t, nil)
	follow(producer, consumer)
	assert.ErrorContains(t, producer.Extend(t.Context(), api.Offer{ID: "r", Blocks: []int{}}), "needs at least 1")
	producer.grow(20)
	_, err := producer.Offer(t.Context(), api.Offer{ID: "closed", Blocks: []int{30}, Tokens: 1})
	require.NoError(t, err)
	require.NoError(t, producer.Pull(t.Context(), api.Pull{ID: "busy", Tickets: []api.Ticket{{Address: producer.Address, Key: strings.Repeat("b", 32)}}, Blocks: []int{50}}))
	for cause, o := range map[string]api.Offer{
		"can only grow at its end": {ID: "r", Blocks: sourceBlocks, Tokens: 19, Open: true},
		"tokens 0 to 20":           {ID: "r", Blocks: sourceBlocks, SkipTokens: 1, Tokens: 30},
		"offered already":          {ID: "r", Open: true},
		"must stay the same":       {ID: "r", Blocks: []int{7, 4, 11}, Tokens: tokens},
		"being written by a pull":  {ID: "r", Blocks: []int{7, 3, 50}, Tokens: tokens},
		"another key":              {ID: "r", Blocks: sourceBlocks, Tokens: tokens, Key: strings.Repeat("c", 32)},
		"have not been offered":    {ID: "r", Blocks: []int{}, FirstBlock: 3, Tokens: tokens},
		"block 7 is listed twice":  {ID: "r", Blocks: []int{7}, FirstBlock: 2, Tokens: tokens},
		"must be an index":         {ID: "r", Blocks: sourceBlocks, FirstBlock: -1, Tokens: tokens},
		`no open offer "closed"`:   {ID: "closed", Blocks: []int{30}, Tokens: 2},
	} {
		assert.ErrorContains(t, producer.Extend(t.Context(), o), cause)
	}
	_, err = producer.Offer(t.Context(), api.Offer{ID: "new", Blocks: []int{31}, FirstBlock: 1, Tokens: 20})
	assert.ErrorContains(t, err, "may leave out only blocks before skip_tokens")

	producer.fill("r")
	require.NoError(t, producer.Extend(t.Context(), api.Offer{ID: "r", Blocks: sourceBlocks[2:], FirstBlock: 2, Tokens: tokens}))
	assert.True(t, consumer.event().OK() && consumer.holds(tokens))
}
