package e2e

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
)

// latentRanks opens the hosts of an engine whose ranks all hold the same cache, of one block, and take turns.
func latentRanks(t *testing.T, size int) (ranks []*host.Host) {
	for i := range size {
		config := configOf(t, fmt.Sprint("rank", i), checksum)
		config.Cache = host.Cache{Model: "test", TPSize: size, TPRank: i, Groups: []host.Group{
			{Name: "kv", DType: "uint8", Layers: 2, KVHeads: 1, Vectors: 1, HeadSize: 64, Blocks: 1, TakeTurns: true},
		}}
		h, err := host.Open(t.Context(), config)
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, h.Close()) })
		ranks = append(ranks, h)
	}
	return ranks
}

func next(t *testing.T, h *host.Host) host.Event {
	event, err := h.Next(t.Context())
	require.NoError(t, err)
	return event
}

var wholeBlock = map[string]host.Extent{"kv": {Blocks: []int{0}, Tokens: 16}}

func TestEveryConsumerReadsFromTheRankWhoseTurnItIs(t *testing.T) {
	t.Parallel()
	producers, consumers := latentRanks(t, 3), latentRanks(t, 2)
	const size = 2 * 16 * 64
	for i, h := range producers {
		copy(h.Arena(), bytes.Repeat([]byte{byte(1 + i)}, size))
	}
	for _, turns := range []string{"0", "1", "2", "", "02"} {
		var tickets []host.Ticket
		for i, h := range producers {
			offer := host.Offer{ID: "r", Groups: map[string]host.Extent{}}
			if strings.Contains(turns, fmt.Sprint(i)) {
				offer.Groups = wholeBlock
			}
			ticket, err := h.Offer(offer)
			require.NoError(t, err)
			tickets = append(tickets, ticket)
		}
		for _, h := range consumers {
			require.NoError(t, h.Pull(host.Pull{ID: "r", Tickets: tickets, Groups: wholeBlock}))
			if event := next(t, h); len(turns) == 1 {
				require.True(t, event.OK(), event.Cause)
				assert.Equal(t, bytes.Repeat([]byte{1 + turns[0] - '0'}, size), h.Arena()[:size])
			} else {
				assert.Equal(t, host.CodeIncompatible, event.Code)
				assert.Contains(t, event.Cause, fmt.Sprint(len(turns), " of those with the same heads offer it"))
			}
		}
		for _, h := range producers {
			assert.Equal(t, len(turns) == 1, next(t, h).OK())
		}
	}
}

func TestAKeptOfferIsOnlyForTheHostThatHasItsKeeper(t *testing.T) {
	t.Parallel()
	producer, first, second := latentRanks(t, 1)[0], latentRanks(t, 1)[0], latentRanks(t, 1)[0]
	keeper, err := producer.Offer(host.Offer{ID: "keeper", Groups: wholeBlock})
	require.NoError(t, err)
	kept, err := producer.Offer(host.Offer{ID: "kept", Groups: wholeBlock, PartOf: "keeper"})
	require.NoError(t, err)
	require.NoError(t, first.Hold(host.Hold{ID: "hold", Tickets: []host.Ticket{keeper}}))
	require.NoError(t, first.Watch("watch", "hold"))
	require.True(t, next(t, first).OK())

	pull := host.Pull{ID: "pull", Tickets: []host.Ticket{kept}, Groups: wholeBlock}
	require.NoError(t, second.Pull(pull))
	assert.Equal(t, host.CodeLeaseExpired, next(t, second).Code)
	require.NoError(t, first.Pull(pull))
	assert.True(t, next(t, first).OK())
	first.Cancel("hold")
}
