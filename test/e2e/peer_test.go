package e2e

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

func TestAProducersDeathFailsOnlyItsOwnPulls(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		victim, healthy := spawn(t, "victim", on(transport)), open(t, "healthy", on(transport))
		consumer, faults := paused(t, transport)
		lost, held := consumer.StartPull(victim.StartOffer()).InMidRead(), consumer.StartHold(victim.StartOffer())
		spared := consumer.StartPull(healthy.StartOffer()).InMidRead()

		// The paused backend notices nothing, and no timeout is near: the side channel must tell.
		victim.sidecar.Kill()
		lost.FailsAs(host.CodePeerLost, "victim")
		held.FailsAs(host.CodePeerLost, victim.sidecar.Address)
		faults.Set(faulty.None)
		spared.EndsOK()
		works(healthy, consumer)
	})
}

func TestAProducersDeathFencesABackendThatCannotStop(t *testing.T) {
	t.Parallel()
	victim, healthy := spawn(t, "victim"), open(t, "healthy")
	consumer, faults := paused(t, "tcp")
	lost, spared := consumer.StartPull(victim.StartOffer()).InMidRead(), consumer.StartPull(healthy.StartOffer()).InMidRead()
	plugin := consumer.plugin()
	rig.Freeze(plugin)
	faults.Set(faulty.None)

	victim.sidecar.Kill()
	lost.FailsAs(host.CodePeerLost, "victim")
	require.False(t, procfs.Runs(plugin.Pid))
	spared.EndsOK()
}

func TestAFailedHelloWritesNothingAndLeavesNoPeer(t *testing.T) {
	t.Parallel()
	stranger := open(t, "stranger", with(func(c *host.Config) { c.Cache.DType, c.Cache.BlockSize = "float16", 32 }))
	consumer := open(t, "consumer")

	offer := stranger.StartOffer()
	pull := consumer.StartPull(offer).FailsAs(host.CodeIncompatible, `dtype is "bfloat16" here and "float16" there`)
	require.False(t, pull.Written)
	require.Empty(t, pull.Event.Transport)
	require.ElementsMatch(t, pull.Blocks, pull.Event.InvalidBlocks)
	require.Empty(t, consumer.Status().Peers)
	offer.FailsAs(host.CodeAbandoned, "incompatible")
	works(open(t, "producer"), consumer)
}

func TestARestartedPeersOldTicketsFailAndItsNewOnesWork(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		producer, consumer := spawn(t, "producer", on(transport)), open(t, "consumer", on(transport))
		works(producer, consumer)
		old := producer.StartOffer()
		producer.killWhole()
		producer = producer.respawn(with(func(c *host.Config) {
			c.Cache.BlockSize, c.Cache.Blocks, c.Cache.Order = 8, 50, []string{"block", "head", "layer", "kv", "token"}
		}))

		stale, fresh := consumer.StartPull(old), consumer.StartPull(producer.StartOffer())
		require.False(t, stale.FailsAs(host.CodePeerLost, "restarted").Written)
		fresh.EndsOK()
	})
}

func TestAFrozenPeerStallsOnlyItsOwnPulls(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		frozen, healthy := spawn(t, "frozen", on(transport)), open(t, "healthy", on(transport))
		consumer, faults := paused(t, transport, briefStall)
		pull := consumer.StartPull(frozen.StartOffer()).InMidRead()

		plugin := frozen.plugin()
		rig.Freeze(frozen.sidecar.Process)
		rig.Freeze(plugin)
		faults.Set(faulty.None)
		tradeUntil(pull.Ended, healthy, consumer)
		pull.FailsAs(host.CodeStalled, "frozen")

		rig.Thaw(plugin)
		rig.Thaw(frozen.sidecar.Process)
		works(frozen, consumer)
	})
}

// tradeUntil moves requests both ways between two hosts until done is closed, and once after.
func tradeUntil(done <-chan struct{}, a, b *node) {
	for giveUp := time.Now().Add(waitLimit); time.Now().Before(giveUp); {
		works(a, b)
		works(b, a)
		select {
		case <-done:
			works(a, b)
			return
		case <-time.After(50 * time.Millisecond):
		}
	}
}

// This test is not parallel, since it counts what the whole process holds.
func TestPeersThatComeAndGoLeaveNothing(t *testing.T) {
	const peers, atOnce = 200, 4
	consumer := open(t, "consumer", on("shm", "tcp"))
	visit := func(i int) {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			producer := spawn(t, "producer", on(transports[i%2]), with(func(c *host.Config) { c.Cache.Blocks = 8 }))
			consumer.StartPull(producer.StartOffer()).EndsOK()
		}) // at whose end the producer is killed
	}
	held := func() (counts []int) {
		pids := []int{os.Getpid()}
		for _, plugin := range consumer.Status().Transports {
			pids = append(pids, plugin.PID)
		}
		for _, pid := range pids {
			u, err := procfs.UsageOf(pid)
			require.NoError(t, err)
			counts = append(counts, u.Descriptors, u.Arenas)
		}
		return append(counts, runtime.NumGoroutine(), len(consumer.Status().Peers))
	}

	// A host's last goroutine may start just after Open returns, so count once it has done some work.
	visit(peers)
	visit(peers + 1)
	testkit.Eventually(t, "the first peers to be forgotten", func() bool { return len(consumer.Status().Peers) == 0 })
	before := held()
	var visitors sync.WaitGroup
	for first := range atOnce {
		visitors.Go(func() {
			for i := first; i < peers; i += atOnce {
				visit(i)
			}
		})
	}
	visitors.Wait()
	after := held()
	for began := time.Now(); !atMost(after, before) && time.Since(began) < waitLimit; after = held() {
		time.Sleep(10 * time.Millisecond)
	}
	assert.True(t, atMost(after, before),
		"descriptors and arenas of the host and each plugin, goroutines and peers went from %v to %v", before, after)
}

func atMost(counts, limits []int) bool {
	for i, n := range counts {
		if n > limits[i] {
			return false
		}
	}
	return true
}
