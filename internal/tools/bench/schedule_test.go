package bench

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAScheduleMovesEveryTokenOnceAndFitsItsLanes(t *testing.T) {
	for seed := range uint64(300) {
		r := rand.New(rand.NewPCG(seed, 0))
		tracks, trackParts, trackUnits, unit := 1+r.IntN(5), 1+r.IntN(10), 1+r.IntN(8), 1+r.IntN(48)
		requests := make([]Request, 1+r.IntN(20))
		for i := range requests {
			tokens := 1 + r.IntN(500)
			requests[i] = Request{Skip: min(r.IntN(2)*r.IntN(600), tokens), Tokens: tokens}
		}

		moved := make([]Request, len(requests))
		for _, round := range schedule(requests, tracks, trackParts, trackUnits, unit) {
			for _, track := range round {
				require.LessOrEqual(t, len(track), trackParts, "seed %d", seed)
				units := 0
				for _, p := range track {
					units += p.entries(unit)
					require.Equal(t, p.Tokens == requests[p.index].Tokens, p.last, "seed %d", seed)
					if moved[p.index].Tokens == 0 {
						moved[p.index] = p.Request
						continue
					}
					require.Equal(t, moved[p.index].Tokens, p.Skip, "seed %d", seed)
					moved[p.index].Tokens = p.Tokens
				}
				require.LessOrEqual(t, units, trackUnits, "seed %d", seed)
			}
		}
		require.Equal(t, requests, moved, "seed %d", seed)
	}
}

func TestStatistics(t *testing.T) {
	require.InDelta(t, 2.0, medianRate([]sample{{0, 5}, {10, 10}, {10, 1}, {100, 50}, {10, 1}}), 1e-9)
	times := []time.Duration{3 * time.Millisecond, time.Millisecond, 2 * time.Millisecond}
	require.InDelta(t, 2.0, percentile(times, 50), 1e-9)
	require.InDelta(t, 3.0, percentile(times, 99), 1e-9)
}
