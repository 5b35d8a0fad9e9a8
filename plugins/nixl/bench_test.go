package nixl_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func median(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)/2]
}

func gbps(bytes int, d time.Duration) float64 { return float64(bytes) / float64(d.Nanoseconds()) }

// A shape is how a direct reader cuts up a read: pieces in a request, and requests in flight.
type shape struct{ batch, depth int }

// shapes are tried side by side, and the fastest counts.
var shapes = []shape{{1 << 30, 1}, {256, 2}, {32, 2}}

// A sweep times a read in each shape, turn by turn.
type sweep struct {
	direct
	times map[shape][]time.Duration
}

func (w *sweep) round(b *testing.B, read directRead) {
	if w.times == nil {
		w.times = map[shape][]time.Duration{}
		w.read(b, directRead{To: read.To, From: read.From, Batch: len(read.To), Depth: 1, Verify: true})
	}
	for _, s := range shapes {
		read.Batch, read.Depth = s.batch, s.depth
		took := w.read(b, read)
		w.times[s] = append(w.times[s], took)
		// Small requests can take minutes under Nagle's algorithm. One that gives up is slower
		// than the first shape in that round, so its median cannot win.
		read.GiveUp = cmp.Or(read.GiveUp, 2*took)
	}
}

func (w *sweep) fastest() (shape, time.Duration) {
	best := slices.MinFunc(shapes, func(a, b shape) int { return int(median(w.times[a]) - median(w.times[b])) })
	return best, median(w.times[best])
}

// BenchmarkPullAgainstDirect compares a whole pull of 4,096 tokens of
// Llama-3.1-8B, from the call to the event, with NIXL reading the same pieces
// directly. They take turns, and the medians are compared.
func BenchmarkPullAgainstDirect(b *testing.B) {
	realNIXL(b)
	const tokens, blocks, planes, piece = 4096, 512, 2 * 32, 32 << 10
	for _, name := range slices.Sorted(maps.Keys(ucxSettings)) {
		b.Run(name, func(b *testing.B) {
			cfg := config(b, blocks, ucxSettings[name], nil)
			cfg.Cache.Layers = planes / 2
			p, c := startProducer(b, cfg), startConsumer(b, cfg)
			direct := sweep{direct: startDirect(b, directSetup{Arena: cfg.Cache.Bytes(), Piece: piece}, ucxSettings[name])}
			bytes := c.pullOK(b, p, tokens).Bytes

			var times []time.Duration
			for b.Loop() {
				pull := c.offer(b, p, tokens)
				start := time.Now()
				c.start(b, pull)
				event := c.event(b)
				times = append(times, time.Since(start))
				c.verify(b, pull, event)

				var read directRead
				for i := range pull.Blocks {
					for plane := range planes {
						read.To = append(read.To, int32(plane*blocks+pull.Blocks[i]))
						read.From = append(read.From, int32(plane*blocks+pull.from[i]))
					}
				}
				direct.round(b, read)
			}
			_, best := direct.fastest()
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(gbps(bytes, median(times)), "kvhaul-GB/s")
			b.ReportMetric(gbps(bytes, best), "direct-GB/s")
			b.ReportMetric(float64(best)/float64(median(times)), "ratio")
		})
	}
}

// BenchmarkDirect is NIXL alone at the best settings known for it: 512 MiB in
// shuffled pieces out of 1 GiB, between two processes.
func BenchmarkDirect(b *testing.B) {
	realNIXL(b)
	const arena, bytes = 1 << 30, 512 << 20
	sameMachine := settings{"UCX_TLS": "sysv,posix,self", "UCX_MM_SEG_SIZE": "34K", "UCX_MM_ERROR_HANDLING": "y"}
	tcp := func(noDelay string) settings {
		return settings{"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "72K", "UCX_TCP_RX_SEG_SIZE": "72K", "UCX_TCP_NODELAY": noDelay}
	}
	for _, c := range []struct {
		name  string
		piece int
		env   settings
	}{
		{"same-machine", 32 << 10, sameMachine},
		{"same-machine", 4 << 10, sameMachine},
		{"tcp", 32 << 10, tcp("y")},
		{"tcp", 4 << 10, tcp("n")},
	} {
		b.Run(fmt.Sprintf("%s/%dKiB", c.name, c.piece>>10), func(b *testing.B) {
			direct := sweep{direct: startDirect(b, directSetup{Arena: arena, Piece: c.piece, Spin: true}, c.env)}
			pick := func() (pieces []int32) {
				for _, i := range rand.Perm(arena / c.piece)[:bytes/c.piece] {
					pieces = append(pieces, int32(i))
				}
				return pieces
			}
			for b.Loop() {
				direct.round(b, directRead{To: pick(), From: pick()})
			}
			s, best := direct.fastest()
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(gbps(bytes, best), "GB/s")
			b.ReportMetric(float64(min(s.batch, bytes/c.piece)), "pieces/request")
		})
	}
}
