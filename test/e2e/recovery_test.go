package e2e

import (
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// BenchmarkRecovery kills a consumer's plugin a quarter of the way into a 512 MiB pull between
// arenas of 1 GiB. It reports the medians from the signal to that pull's event, and to the event
// of a pull of 128 MiB that is started then.
func BenchmarkRecovery(b *testing.B) {
	const stall = 500 * time.Millisecond
	for _, transport := range transports {
		b.Run(transport, func(b *testing.B) {
			config := configOf(b, "", on(transport))
			config.Cache = host.Cache{Model: "llama", DType: "bfloat16", Layers: 32, KVHeads: 8, HeadSize: 128, Blocks: 512}
			config.Timeouts.Stall, config.Logger = stall, hclog.NewNullLogger()
			p := newPair(b, config)

			var toEvent, toOK []time.Duration
			for b.Loop() {
				time.Sleep(2 * stall) // until the restart backoff has been reset
				event, ok := p.crashAndRecover()
				toEvent, toOK = append(toEvent, event), append(toOK, ok)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(toEvent), "ms-to-event")
			b.ReportMetric(median(toOK), "ms-to-next-ok")
		})
	}
}

// A pair is two bare hosts. Nodes would check and poison blocks in the middle of the timing.
type pair struct {
	*testing.B
	producer, consumer *host.Host
	layout             *pattern.Layout
}

func newPair(b *testing.B, config host.Config) pair {
	layout, err := rig.Layout(config.Cache)
	require.NoError(b, err)
	open := func() *host.Host {
		h, err := host.Open(b.Context(), config)
		require.NoError(b, err)
		b.Cleanup(func() { require.NoError(b, h.Close()) })
		return h
	}
	return pair{b, open(), open(), layout}
}

func (p pair) crashAndRecover() (toEvent, toOK time.Duration) {
	from, to := rand.Perm(512), rand.Perm(512)
	victim, victimsPlace := p.prepare("victim", from[:256], to[:256])
	next, nextsPlace := p.prepare("next", from[256:320], to[256:320])
	plugin := p.consumer.Status().Transports[0].PID

	require.NoError(p, p.consumer.Pull(victim))
	for began := time.Now(); p.layout.Progress(p.consumer.Arena(), victimsPlace) < 0.25; time.Sleep(time.Millisecond) {
		require.Less(p, time.Since(began), waitLimit)
	}
	require.Positive(p, plugin)
	killed := time.Now()
	require.NoError(p, syscall.Kill(plugin, syscall.SIGKILL))
	p.expect(p.consumer, host.CodePluginCrashed)
	toEvent = time.Since(killed)
	require.NoError(p, p.consumer.Pull(next))
	p.expect(p.consumer, "")
	toOK = time.Since(killed)

	require.NoError(p, p.layout.Verify(p.consumer.Arena(), nextsPlace))
	p.expect(p.producer, host.CodeAbandoned)
	p.expect(p.producer, "")
	return toEvent, toOK
}

// prepare fills and offers some blocks, and returns the pull of them into others.
func (p pair) prepare(id string, from, to []int) (host.Pull, pattern.Request) {
	source, target := p.layout.Whole(from), p.layout.Whole(to)
	source.Seed = hosttest.NewPrompt().Seed
	target.Seed = source.Seed
	p.layout.Fill(p.producer.Arena(), source)
	p.layout.Poison(p.consumer.Arena(), target)
	ticket, err := p.producer.Offer(host.Offer{ID: id, Blocks: from, Tokens: source.Tokens})
	require.NoError(p, err)
	return host.Pull{ID: id, Tickets: []host.Ticket{ticket}, Blocks: to}, target
}

func (p pair) expect(h *host.Host, code host.Code) {
	e, err := h.Next(p.Context())
	require.NoError(p, err)
	require.Equal(p, code, e.Code, e.Cause)
}

func median(times []time.Duration) (milliseconds float64) {
	slices.Sort(times)
	return times[len(times)/2].Seconds() * 1000
}
