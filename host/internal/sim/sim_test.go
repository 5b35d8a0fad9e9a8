package sim

import (
	"flag"
	"fmt"
	"maps"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

var (
	seeds     = flag.Uint64("seeds", 2000, "how many seeds to run")
	firstSeed = flag.Uint64("first-seed", 1, "the first of them")
	oneSeed   = flag.Uint64("seed", 0, "run only this seed, and print its transcript")
)

func TestSimulation(t *testing.T) {
	if *oneSeed != 0 {
		_, err := simulate(*oneSeed, func(line string) { fmt.Println(line) })
		require.NoError(t, err)
		return
	}
	defer debug.SetGCPercent(debug.SetGCPercent(1000)) // a run's heap is tiny and short-lived

	const enough = 10 // failures: a long run should show more than its first
	var next, failures atomic.Uint64
	var mu sync.Mutex
	var workers sync.WaitGroup
	outcomes := map[string]int{}
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for n := next.Add(1) - 1; n < *seeds && failures.Load() < enough; n = next.Add(1) - 1 {
				seed := *firstSeed + n
				seen, err := simulate(seed, nil)
				if err != nil {
					failures.Add(1)
					t.Errorf("seed %d: %v\nreplay: go test ./host/internal/sim -run TestSimulation -seed %d -v", seed, err, seed)
				}
				mu.Lock()
				for outcome, count := range seen {
					outcomes[outcome] += count
				}
				mu.Unlock()
			}
		})
	}
	workers.Wait()
	t.Logf("%d seeds: %v", *seeds, outcomes)

	// A simulation that never gets into trouble proves nothing.
	if *seeds >= 2000 && !t.Failed() {
		for _, outcome := range []string{
			"ok", core.Cancelled, core.Shutdown, core.Timeout, core.Stalled, core.PluginCrashed,
			core.PeerLost, core.Incompatible, core.NoTransport, core.LeaseExpired, core.Abandoned,
			core.Corrupt, core.TransportError, core.Unfenced, "deliberate fence", "ok after a rerun", "late completion",
			"gave way", "link closed by a producer with few descriptors",
			"engine restart with live requests", "restart in mid-read", "relink", "ok in rounds",
			"probe with payload", "restart on complaints", "check before a removal",
		} {
			assert.Positive(t, outcomes[outcome], "no seed led to %q", outcome)
		}
	}
}

// These lead to cases that about one seed in 100,000 reaches.
func TestRareSeeds(t *testing.T) {
	for seed, what := range map[uint64]string{
		46651:  "an unkillable plugin starves a side channel",
		308036: "an unkillable plugin starves a hello",
		216875: "links that keep being closed repeat a claim whose offer never comes",
		289289: "a host stands still while payload starves its hello",
		791441: "the same, and its read ends meanwhile",
		937424: "a host reads from itself, and each attempt costs a fence",
		262822: "such a read cannot be stopped after a cancel that was not its fault",
		219038: "one transport's payload holds back the news that another's plugin was replaced",
	} {
		_, err := simulate(seed, nil)
		assert.NoError(t, err, what)
	}
}

func TestASeedAlwaysGivesTheSameRun(t *testing.T) {
	for seed := uint64(1); seed <= 40; seed++ {
		var first, second strings.Builder
		a, _ := simulate(seed, func(line string) { first.WriteString(line + "\n") })
		b, _ := simulate(seed, func(line string) { second.WriteString(line + "\n") })
		require.NotEmpty(t, first.String())
		require.Equal(t, first.String(), second.String(), "seed %d", seed)
		require.True(t, maps.Equal(a, b))
	}
}
