package host_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func largeConfig(t testing.TB, blocks int) host.Config {
	cfg := smallConfig(t)
	cfg.Cache.Blocks, cfg.Cache.BlockSize = blocks, 1
	cfg.Timeouts.Lease, cfg.Timeouts.Pull = time.Hour, time.Hour
	return cfg
}

func TestTooManyClaimsWaitForTheirOffers(t *testing.T) {
	const limit, extra = 65536, 2464
	cfg := largeConfig(t, 1)
	producer, first, second := openHost(t, cfg), openHost(t, cfg), openHost(t, cfg)
	key := func(i int) string { return fmt.Sprintf("%032x", i) }
	hold := func(consumer *host.Host, i int) {
		ticket := host.Ticket{Address: producer.Status().Address, Key: key(i)}
		require.NoError(t, consumer.Hold(host.Hold{ID: key(i), Tickets: []host.Ticket{ticket}, OfferWait: 10 * time.Minute}))
	}
	// A link keeps its order. So once the last claim on it has been refused, all before it have arrived.
	for i := range limit - 1 {
		hold(first, i)
	}
	require.NoError(t, first.Hold(host.Hold{ID: "last", Tickets: []host.Ticket{{Address: producer.Status().Address, Key: key(0), Incarnation: producer.Status().Incarnation}}}))
	require.Equal(t, "last", nextEvent(t, first).ID)

	for i := range 1 + extra {
		hold(second, limit+i)
	}
	for range extra {
		event := nextEvent(t, second)
		require.Equal(t, host.CodeBusy, event.Code)
		require.Contains(t, event.Cause, "65536 claims")
	}

	_, err := producer.Offer(host.Offer{ID: "o", Key: key(limit), Blocks: []int{0}, Tokens: 1})
	require.NoError(t, err)
	require.NoError(t, second.Pull(host.Pull{ID: key(limit), Tickets: []host.Ticket{{Address: producer.Status().Address, Key: key(limit)}}, Blocks: []int{0}}))
	assert.True(t, nextEvent(t, second).OK(), "a claim within the limit has waited")
}

// In these benchmarks, the time for each item should be about the same at both sizes.

func BenchmarkCancelQueuedPulls(b *testing.B) {
	for _, pulls := range []int{6000, 60_000} {
		b.Run(fmt.Sprint("pulls=", pulls), func(b *testing.B) {
			cfg, paused := largeConfig(b, pulls), faulty.New(b, "tcp", faulty.Pause)
			producer := openHost(b, cfg)
			cfg.Transports = []host.Transport{{Name: "tcp", Path: paused.Path, Env: paused.Env}}
			consumer := openHost(b, cfg)
			for b.Loop() {
				b.StopTimer()
				for i := range pulls {
					ticket, err := producer.Offer(host.Offer{ID: fmt.Sprint(i), Blocks: []int{i}, Tokens: 1})
					require.NoError(b, err)
					require.NoError(b, consumer.Pull(host.Pull{ID: fmt.Sprint(i), Tickets: []host.Ticket{ticket}, Blocks: []int{i}}))
				}
				testkit.Eventually(b, "the reads", func() bool { return consumer.Requests()[pulls-1].Phase == "reading" })
				b.StartTimer()
				for i := range pulls {
					consumer.Cancel(fmt.Sprint(i))
				}
				for range pulls {
					require.Equal(b, host.CodeCancelled, nextEvent(b, consumer).Code)
					nextEvent(b, producer)
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*pulls), "ns/cancel")
			assert.Zero(b, consumer.Status().Transports[0].Restarts, "the plugin answered its cancels in time")
		})
	}
}

func BenchmarkGrowAnOpenOffer(b *testing.B) {
	for _, steps := range []int{1000, 10_000} {
		b.Run(fmt.Sprint("steps=", steps), func(b *testing.B) {
			cfg, blocks := largeConfig(b, steps), make([]int, steps)
			for i := range blocks {
				blocks[i] = i
			}
			producer, consumer := openHost(b, cfg), openHost(b, cfg)
			for b.Loop() {
				ticket, err := producer.Offer(host.Offer{ID: "r", Open: true})
				require.NoError(b, err)
				require.NoError(b, consumer.Pull(host.Pull{ID: "r", Tickets: []host.Ticket{ticket}, Blocks: blocks}))
				testkit.Eventually(b, "the claim", func() bool { return consumer.Requests()[0].Phase == "following" })
				for i := range steps {
					require.NoError(b, producer.Extend(host.Offer{ID: "r", Blocks: blocks[i : i+1], FirstBlock: i, Tokens: i + 1, Open: i+1 < steps}))
				}
				require.True(b, nextEvent(b, consumer).OK() && nextEvent(b, producer).OK())
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*steps), "ns/step")
		})
	}
}
