package sidecar

import (
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

const (
	blockBytes = 24 << 10
	mib        = 1 << 20
)

// A traffic is pulls of one size that cross one link, dealt out in turn to its producers and consumers.
type traffic struct {
	producers, consumers int
	pulls, bytes         int
	every, timeout       time.Duration
	megabits             int
	queue                string // for how long the link holds packets before it drops them

	t           *testing.T
	here, there *machine
	from, to    []*node
}

func (f *traffic) blocks(slot int) (blocks []int) {
	count := (f.bytes + blockBytes - 1) / blockBytes
	for b := range count {
		blocks = append(blocks, slot*count+b)
	}
	return blocks
}

// cache returns one with room for so many pulls.
func (f *traffic) cache(pulls int) (*pattern.Layout, object) {
	cache := smallCache
	cache.Blocks = pulls * len(f.blocks(0))
	l, err := pattern.New(cache)
	require.NoError(f.t, err)
	return l, object{"blocks": cache.Blocks}
}

func (f *traffic) request(slot int) pattern.Request {
	return pattern.Request{Seed: 1, Blocks: f.blocks(slot), Tokens: 16 * len(f.blocks(slot))}
}

// start starts the sidecars, which have the default stall time.
func (f *traffic) start(t *testing.T) {
	f.t, f.here, f.there = t, newMachine(t), newMachine(t)
	join(f.here, f.there, 0)
	launch := func(m *machine, listen string, pulls int) *node {
		settings := overTCP(listen, nil)
		_, settings["cache"] = f.cache(pulls)
		settings["timeouts"] = object{"start": "1m", "lease": "5m"}
		return m.configure(settings).start()
	}
	for range f.producers {
		n := launch(f.there, "10.0.0.2:0", 1)
		l, _ := f.cache(1)
		l.Fill(n.Arena(), f.request(0))
		f.from = append(f.from, n)
	}
	for range f.consumers {
		f.to = append(f.to, launch(f.here, "127.0.0.1:0", f.pulls/f.consumers))
	}
	f.limit(f.megabits)
}

func (f *traffic) limit(megabits int) {
	f.there.sh("tc qdisc replace dev eth0 root tbf rate %dmbit burst 64k latency %s", megabits, f.queue)
}

// begin makes the pulls.
func (f *traffic) begin() {
	var pulls []api.Pull
	for i := range f.pulls {
		id, source := strconv.Itoa(i), f.request(0)
		ticket, err := f.from[i%f.producers].Offer(f.t.Context(), api.Offer{ID: id, Blocks: source.Blocks, Tokens: source.Tokens})
		require.NoError(f.t, err)
		pulls = append(pulls, api.Pull{ID: id, Tickets: []api.Ticket{ticket}, Blocks: f.blocks(i / f.consumers), TimeoutMS: int(f.timeout.Milliseconds())})
	}
	began := time.Now()
	for i, pull := range pulls {
		time.Sleep(time.Until(began.Add(time.Duration(i) * f.every)))
		require.NoError(f.t, f.to[i%f.consumers].Pull(f.t.Context(), pull))
	}
}

// failures waits for every pull, and checks the bytes of those that end ok.
func (f *traffic) failures() (failed []api.Event) {
	l, _ := f.cache(f.pulls / f.consumers)
	for i := range f.pulls {
		consumer := f.to[i%f.consumers]
		if event := consumer.event(); event.OK() {
			id, _ := strconv.Atoi(event.ID)
			require.NoError(f.t, l.Verify(consumer.Arena(), f.request(id/f.consumers)))
		} else {
			event.InvalidBlocks = nil // too long to print
			failed = append(failed, event)
		}
	}
	return failed
}

// together runs subtests that mostly wait. All are set up before any begins, since that takes the CPU.
func together(t *testing.T, all map[string]*traffic, test func(t *testing.T, name string, f *traffic)) {
	var ready, done sync.WaitGroup
	ready.Add(len(all))
	for name, f := range all {
		done.Go(func() {
			isReady := sync.OnceFunc(ready.Done)
			defer isReady()
			t.Run(name, func(t *testing.T) {
				f.start(t)
				isReady()
				ready.Wait()
				test(t, name, f)
			})
		})
	}
	done.Wait()
}

func TestASlowLinkIsNotStalled(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft, needsTbf) {
		return
	}
	together(t, map[string]*traffic{
		"3 Mbit":       {producers: 1, consumers: 1, pulls: 1, bytes: 4 * mib, megabits: 3, queue: "400ms", timeout: time.Minute},
		"a long queue": {producers: 1, consumers: 2, pulls: 2, bytes: 4 * mib, megabits: 5, queue: "4s", timeout: time.Minute, every: 3 * time.Second},
		"shared":       {producers: 1, consumers: 8, pulls: 8, bytes: 4 * mib, megabits: 20, queue: "400ms", timeout: time.Minute},
		"lossy":        {producers: 1, consumers: 1, pulls: 2, bytes: 4 * mib, megabits: 10, queue: "50ms", timeout: time.Minute},
		"no replies":   {producers: 1, consumers: 1, pulls: 1, bytes: 4 * mib, megabits: 3, queue: "50ms", timeout: time.Minute},
	}, func(t *testing.T, name string, f *traffic) {
		if name == "lossy" {
			f.there.sh("ip link set eth0 gso_max_segs 1") // or the filter would see dozens of packets as one
			f.here.filter("numgen random mod 50 0 drop")
			f.there.filter("numgen random mod 50 0 drop")
		}
		f.begin()
		if name == "no replies" { // for longer than the stall time, the payload leaves no room for the side channel
			awaitBytes := func(n int) {
				testkit.Eventually(t, "payload", func() bool { return f.here.receivedOn(0) > n })
			}
			awaitBytes(100_000)
			f.here.filter("tcp sport " + portOf(f.from[0].status().Address) + " drop")
			awaitBytes(2_600_000)
			f.here.filter()
		}
		assert.Empty(t, f.failures())
	})
}

func TestOverloadLeavesAsManyPullsAsThereWasTimeFor(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsTbf) {
		return
	}
	const timeout = 11 * time.Second
	together(t, map[string]*traffic{
		"a burst":        {producers: 1, consumers: 1, pulls: 12, bytes: 16 * mib, megabits: 100, queue: "50ms", timeout: timeout},
		"many producers": {producers: 6, consumers: 1, pulls: 6, bytes: 8 * mib, megabits: 30, queue: "50ms", timeout: timeout},
		"many consumers": {producers: 1, consumers: 6, pulls: 6, bytes: 8 * mib, megabits: 30, queue: "50ms", timeout: timeout},
		"sustained":      {producers: 1, consumers: 1, pulls: 17, bytes: 16 * mib, megabits: 100, queue: "50ms", timeout: timeout / 2, every: 600 * time.Millisecond},
	}, func(t *testing.T, _ string, f *traffic) {
		waited := waitForCPU(t)
		f.begin()
		failed := f.failures()
		if share := waited(); share > 0.2 {
			t.Skipf("this test needs a machine on which the link is the limit, and here a thread waited for a core %.0f%% of the time", 100*share)
		}
		for _, event := range failed {
			assert.Equal(t, "timeout", event.Code, event.Cause)
			assert.Regexp(t, `gave way to others.*MB/s|did not finish within`, event.Cause)
		}
		const payload = 1448.0 / 1514 // of a packet
		timeFor := float64(f.megabits) * 1e6 / 8 * payload * (f.timeout + time.Duration(f.pulls-1)*f.every).Seconds() / float64(f.bytes)
		t.Logf("%d of %d ended ok, with time for %.1f; late for a core %.0f%% of the time", f.pulls-len(failed), f.pulls, timeFor, 100*waited())
		assert.GreaterOrEqual(t, f.pulls-len(failed), int(timeFor)-1, "%+v", failed)
	})
}

// waitForCPU returns a function that tells for what share of the time since then a goroutine that
// wakes every 10 ms has been late. Deadlines mean little on a machine that is short of cores.
func waitForCPU(t *testing.T) (share func() float64) {
	const nap = 10 * time.Millisecond
	var late atomic.Int64
	var napping sync.WaitGroup
	t.Cleanup(napping.Wait)
	napping.Go(func() {
		for t.Context().Err() == nil {
			began := time.Now()
			time.Sleep(nap)
			late.Add(int64(time.Since(began) - nap))
		}
	})
	began := time.Now()
	return func() float64 { return float64(late.Load()) / float64(time.Since(began)) }
}

func TestADipFailsNoPull(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsTbf) {
		return
	}
	load := func(producers, consumers int) *traffic {
		return &traffic{producers: producers, consumers: consumers, pulls: 3, bytes: 8 * mib, megabits: 30, queue: "50ms", timeout: 16 * time.Second}
	}
	together(t, map[string]*traffic{"producers": load(3, 1), "consumers": load(1, 3)}, func(t *testing.T, _ string, f *traffic) {
		f.begin()
		awaitBytes := func(n int) {
			testkit.Eventually(t, "payload", func() bool { return f.here.receivedOn(0) > n })
		}
		awaitBytes(10 * mib)
		f.limit(5) // at which there would be time for two at most
		time.Sleep(5 * time.Second / 2)
		f.limit(f.megabits)
		assert.Empty(t, f.failures())
	})
}
