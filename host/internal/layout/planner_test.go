package layout

import (
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

type segment struct{ Src, Dst, Len int }

func mustNew(t testing.TB, s Spec) *Geometry {
	g, problems := New(s)
	require.Empty(t, problems)
	return g
}

// A shard is one rank's cache with a request in it. Its methods are the oracle, and share
// nothing with the planner.
type shard struct {
	*Geometry
	arena  []byte
	blocks []int // from token 0
}

func (s shard) holds() (first, count int) {
	if s.KVHeads%s.TPSize == 0 {
		return s.TPRank * (s.KVHeads / s.TPSize), s.KVHeads / s.TPSize
	}
	return s.TPRank / (s.TPSize / s.KVHeads), 1
}

func (s shard) kvs() int {
	if s.MLA {
		return 1
	}
	return 2
}

func (s shard) vectorAt(layer, kv, token, head int) []byte {
	first, heads := s.holds()
	index := 0
	for _, axis := range s.Order {
		switch axis {
		case "layer":
			index = index*s.Layers + layer
		case "kv":
			index = index*s.kvs() + kv
		case "block":
			index = index*s.Blocks + s.blocks[token/s.BlockSize]
		case "token":
			index = index*s.BlockSize + token%s.BlockSize
		case "head":
			index = index*heads + head - first
		}
	}
	size := s.HeadSize * 2
	return s.arena[index*size:][:size]
}

func (s shard) each(span Span, firstHead, heads int, visit func(layer, kv, token, head int)) {
	for layer := range s.Layers {
		for kv := range s.kvs() {
			for token := span.Skip; token < span.End; token++ {
				for head := firstHead; head < firstHead+heads; head++ {
					visit(layer, kv, token, head)
				}
			}
		}
	}
}

func (s shard) table(span Span) Table {
	first, end := s.Entries(span)
	t := Table{First: first}
	for _, b := range s.blocks[first:end] {
		t.Blocks = append(t.Blocks, uint32(b))
	}
	return t
}

// randomEngine returns every rank of an engine, full of noise.
func randomEngine(t *testing.T, r *rand.Rand, s Spec, tokens int) (ranks []shard) {
	for s.TPSize = 1 + r.IntN(8); !Shardable(s.KVHeads, s.TPSize); {
		s.TPSize = 1 + r.IntN(8)
	}
	s.BlockSize, s.Order = 1+r.IntN(9), slices.Clone(Axes)
	s.Blocks = tokens/s.BlockSize + 1 + r.IntN(3)
	if r.IntN(4) > 0 {
		r.Shuffle(len(s.Order), func(i, j int) { s.Order[i], s.Order[j] = s.Order[j], s.Order[i] })
	}
	for s.TPRank = 0; s.TPRank < s.TPSize; s.TPRank++ {
		one := shard{Geometry: mustNew(t, s), blocks: r.Perm(s.Blocks)}
		if r.IntN(3) == 0 {
			slices.Sort(one.blocks) // neighbours, which the planner merges
		}
		one.arena = make([]byte, one.Bytes())
		_, _ = rand.NewChaCha8([32]byte{byte(r.Uint32()), byte(r.Uint32()), byte(r.Uint32())}).Read(one.arena)
		ranks = append(ranks, one)
	}
	return ranks
}

func TestPlansMatchACopyOfOneVectorAtATime(t *testing.T) {
	for seed := range uint64(600) {
		r := rand.New(rand.NewPCG(seed, 0))
		model := Spec{Model: "m", DType: "half", Layers: 1 + r.IntN(3), HeadSize: 2 + r.IntN(3), KVHeads: []int{1, 2, 4, 6, 12}[r.IntN(5)]}
		model.MLA = model.KVHeads == 1 && r.IntN(2) == 0
		span := Span{End: 1 + r.IntN(30)}
		span.Skip = r.IntN(span.End+1) * r.IntN(2)
		producers, consumers := randomEngine(t, r, model, span.End), randomEngine(t, r, model, span.End)

		// Replicas of a head hold the same vectors.
		holder := map[int]shard{}
		for _, p := range producers {
			first, count := p.holds()
			p.each(span, first, count, func(layer, kv, token, head int) {
				if _, ok := holder[head]; !ok {
					holder[head] = p
				}
				copy(p.vectorAt(layer, kv, token, head), holder[head].vectorAt(layer, kv, token, head))
			})
		}

		for _, c := range consumers {
			want, wantBytes := c, 0
			want.arena = slices.Clone(c.arena)
			first, count := c.holds()
			c.each(span, first, count, func(layer, kv, token, head int) {
				wantBytes += copy(want.vectorAt(layer, kv, token, head), holder[head].vectorAt(layer, kv, token, head))
			})

			moved := 0
			for _, p := range producers {
				for s := range plan.Segments[segment](Plan(p.Geometry, c.Geometry, p.table(span), c.table(span), span)) {
					moved += copy(c.arena[s.Dst:s.Dst+s.Len], p.arena[s.Src:s.Src+s.Len])
				}
				checkChecksums(t, seed, p, c, span)
			}
			// The whole arena is compared, so a byte outside the covered tokens counts too.
			if !bytes.Equal(want.arena, c.arena) || moved != wantBytes {
				t.Fatalf("seed %d: tokens %v from %+v to %+v: moved %d bytes of %d, or to the wrong places",
					seed, span, producers[0].Spec, c.Spec, moved, wantBytes)
			}
		}
	}
}

func checkChecksums(t *testing.T, seed uint64, p, c shard, span Span) {
	heads := Reads(p.KVHeads, p.Rank(), c.Rank())
	if heads.Count == 0 {
		return
	}
	var want uint32
	p.each(span, heads.First, heads.Count, func(layer, kv, token, head int) {
		want = crc32.Update(want, crc32.MakeTable(crc32.Castagnoli), p.vectorAt(layer, kv, token, head))
	})
	for _, s := range []shard{p, c} {
		if got, err := s.Checksum(context.Background(), s.arena, s.table(span), span, heads); err != nil || got != want {
			t.Fatalf("seed %d: the checksum of %+v is %08x (%v), not %08x", seed, s.Spec, got, err, want)
		}
	}
}

func llama70B(blocks, blockSize, tp int, order ...string) Spec {
	if order == nil {
		order = Axes
	}
	return Spec{Model: "llama", DType: "bf16", Layers: 80, KVHeads: 8, HeadSize: 128, Blocks: blocks, BlockSize: blockSize, TPSize: tp, Order: order}
}

func TestSegmentsAreAsLongAsTheLayoutsAllow(t *testing.T) {
	headFirst := []string{"layer", "kv", "block", "head", "token"}
	blockFirst := []string{"block", "layer", "kv", "token", "head"}
	for _, c := range []struct {
		name     string
		src, dst Spec
		from, to []uint32
		want     int
	}{
		{"a block of one layer", llama70B(4, 16, 1), llama70B(4, 16, 1), []uint32{2, 0}, []uint32{1, 3}, 32 << 10},
		{"neighbouring blocks", llama70B(4, 16, 1), llama70B(4, 16, 1), []uint32{0, 1}, []uint32{2, 3}, 64 << 10},
		{"neighbours with heads first", llama70B(4, 16, 1, headFirst...), llama70B(4, 16, 1, headFirst...), []uint32{0, 1}, []uint32{2, 3}, 64 << 10},
		{"a block of every layer", llama70B(4, 16, 1, blockFirst...), llama70B(4, 16, 1, blockFirst...), []uint32{2, 0}, []uint32{1, 3}, 80 * 64 << 10},
		{"two heads of a token", llama70B(4, 16, 4), llama70B(4, 16, 1), []uint32{2, 0}, []uint32{1, 3}, 512},
		{"two heads of a block", llama70B(4, 16, 4, headFirst...), llama70B(4, 16, 1, headFirst...), []uint32{2, 0}, []uint32{1, 3}, 8 << 10},
	} {
		p := Plan(mustNew(t, c.src), mustNew(t, c.dst), Table{Blocks: c.from}, Table{Blocks: c.to}, Span{End: 32})
		lengths := map[int]bool{}
		for s := range plan.Segments[segment](p) {
			lengths[s.Len] = true
		}
		assert.Equal(t, map[int]bool{c.want: true}, lengths, c.name)
	}
}

func shuffled(blocks int) Table {
	t := Table{}
	for _, b := range rand.Perm(blocks) {
		t.Blocks = append(t.Blocks, uint32(b))
	}
	return t
}

// BenchmarkPlan plans and encodes a Llama-3.1-70B request in shuffled blocks.
func BenchmarkPlan(b *testing.B) {
	for _, tokens := range []int{131072, 1310720} {
		for _, tp := range []int{1, 4} {
			b.Run(fmt.Sprintf("tokens=%d/tp=%dto1", tokens, tp), func(b *testing.B) {
				blocks := tokens / 16
				src, dst := mustNew(b, llama70B(blocks, 16, tp)), mustNew(b, llama70B(blocks, 16, 1))
				from, to := shuffled(blocks), shuffled(blocks)
				var encoded []byte
				b.ReportAllocs()
				for b.Loop() {
					var err error
					if encoded, err = proto.Marshal(Plan(src, dst, from, to, Span{End: tokens}).Proto()); err != nil {
						b.Fatal(err)
					}
				}
				b.ReportMetric(float64(len(encoded))/1024, "KiB/plan")
			})
		}
	}
}

func BenchmarkChecksum(b *testing.B) {
	for _, order := range [][]string{Axes, {"layer", "kv", "block", "head", "token"}} {
		b.Run(order[3]+"-first", func(b *testing.B) {
			g := mustNew(b, llama70B(32, 16, 1, order...))
			arena, table := bytes.Repeat([]byte{1}, g.Bytes()), shuffled(32)
			b.SetBytes(int64(len(arena)))
			for b.Loop() {
				if _, err := g.Checksum(b.Context(), arena, table, Span{End: 32 * 16}, Heads{0, 8}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
