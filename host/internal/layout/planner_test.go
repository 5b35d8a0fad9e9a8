package layout

import (
	"bytes"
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

// A shard is one group of one rank's cache, with a request in it. Its methods are the oracle, and share
// nothing with the planner.
type shard struct {
	*Group
	rank   Rank
	arena  []byte
	blocks []int // from token 0
}

func (s shard) holds() (first, count int) {
	if s.KVHeads%s.rank.Size == 0 {
		return s.rank.Index * (s.KVHeads / s.rank.Size), s.KVHeads / s.rank.Size
	}
	return s.rank.Index / (s.rank.Size / s.KVHeads), 1
}

func (s shard) vectorAt(layer, kv, token, head int) []byte {
	first, heads := s.holds()
	index := 0
	for _, axis := range s.Order {
		switch axis {
		case "layer":
			index = index*(s.LayerRange[1]-s.LayerRange[0]) + layer - s.LayerRange[0]
		case "kv":
			index = index*s.Vectors + kv
		case "block":
			index = index*s.Blocks + s.blocks[token/s.BlockSize]
		case "token":
			index = index*s.BlockSize + token%s.BlockSize
		case "head":
			index = index*heads + head - first
		}
	}
	size := s.HeadSize * 2
	return s.arena[s.Offset:][:s.Bytes][index*size:][:size]
}

// each visits the span's vectors that s holds.
func (s shard) each(span Span, visit func(layer, kv, token, head int)) {
	first, heads := s.holds()
	for layer := s.LayerRange[0]; layer < s.LayerRange[1]; layer++ {
		for kv := range s.Vectors {
			for token := span.Skip; token < span.End; token++ {
				for head := first; head < first+heads; head++ {
					visit(layer, kv, token, head)
				}
			}
		}
	}
}

func (s shard) has(layer, head int) bool {
	first, heads := s.holds()
	return s.LayerRange[0] <= layer && layer < s.LayerRange[1] && first <= head && head < first+heads
}

func (s shard) table(span Span) Table {
	first, end := s.Entries(span)
	t := Table{Span: span}
	for _, b := range s.blocks[first:end] {
		t.Blocks = append(t.Blocks, uint32(b))
	}
	return t
}

// A cache is all of one rank's groups.
type cache struct {
	*Geometry
	arena  []byte
	shards map[string]shard
}

const mostTokens = 30

// randomEngine returns every rank of every stage of an engine, full of noise.
func randomEngine(t *testing.T, r *rand.Rand, model []GroupSpec) (ranks []cache) {
	s := Spec{Model: "m", PPSize: 1 + r.IntN(3)}
	for s.TPSize == 0 || slices.ContainsFunc(model, func(g GroupSpec) bool { return !Shardable(g.KVHeads, s.TPSize) }) {
		s.TPSize = 1 + r.IntN(8)
	}
	next := make([]int, len(model)) // each group's first layer that no stage has yet
	for s.PPRank = range s.PPSize {
		s.Groups = nil
		for i, g := range model {
			end := g.Layers
			if s.PPRank < s.PPSize-1 {
				end = next[i] + r.IntN(g.Layers-next[i]+1)
			}
			g.LayerRange, next[i] = []int{next[i], end}, end
			g.BlockSize, g.Order = 1+r.IntN(9), slices.Clone(Axes)
			g.Blocks = mostTokens/g.BlockSize + 1 + r.IntN(3)
			if r.IntN(4) > 0 {
				r.Shuffle(len(g.Order), func(i, j int) { g.Order[i], g.Order[j] = g.Order[j], g.Order[i] })
			}
			s.Groups = slices.Insert(s.Groups, r.IntN(i+1), g)
		}
		for s.TPRank = range s.TPSize {
			c := cache{Geometry: mustNew(t, s), shards: map[string]shard{}}
			c.arena = make([]byte, c.Bytes())
			_, _ = rand.NewChaCha8([32]byte{byte(r.Uint32()), byte(r.Uint32()), byte(r.Uint32())}).Read(c.arena)
			for _, g := range c.Groups {
				blocks := r.Perm(g.Blocks)
				if r.IntN(3) == 0 {
					slices.Sort(blocks) // neighbours, which the planner merges
				}
				c.shards[g.Name] = shard{g, c.Rank, c.arena, blocks}
			}
			ranks = append(ranks, c)
		}
	}
	return ranks
}

func TestPlansMatchACopyOfOneVectorAtATime(t *testing.T) {
	for seed := range uint64(400) {
		r := rand.New(rand.NewPCG(seed, 0))
		var model []GroupSpec
		offered, pulled := map[string]Span{}, map[string]Span{}
		for i := range 1 + r.IntN(3) {
			name, end := fmt.Sprint("g", i), 1+r.IntN(mostTokens)
			model = append(model, GroupSpec{
				Name: name, DType: "half", Layers: 1 + r.IntN(4), Vectors: 1 + r.IntN(2), HeadSize: 2 + r.IntN(3), KVHeads: []int{1, 2, 4, 6, 12}[r.IntN(5)],
			})
			skip := r.IntN(end+1) * r.IntN(2)
			offered[name], pulled[name] = Span{r.IntN(skip + 1), end}, Span{skip, end}
		}
		producers, consumers := randomEngine(t, r, model), randomEngine(t, r, model)

		// Replicas of a head hold the same vectors: those of the first rank that has it.
		original := func(group string, layer, kv, token, head int) []byte {
			i := slices.IndexFunc(producers, func(p cache) bool { return p.shards[group].has(layer, head) })
			return producers[i].shards[group].vectorAt(layer, kv, token, head)
		}
		fill := func(c cache, arena []byte) (bytes int) {
			for name, s := range c.shards {
				s.arena = arena
				s.each(pulled[name], func(layer, kv, token, head int) {
					bytes += copy(s.vectorAt(layer, kv, token, head), original(name, layer, kv, token, head))
				})
			}
			return bytes
		}
		for _, p := range producers {
			fill(p, p.arena)
		}

		for _, c := range consumers {
			want := slices.Clone(c.arena)
			wantBytes, moved := fill(c, want), 0
			for _, p := range producers {
				var from, to []Selection
				var crc uint32
				for _, o := range Overlaps(p.Geometry, c.Geometry) {
					name := o.Src.Name
					require.Contains(t, Settlers(p.Geometry, c.Rank.Size), c.Rank.Index, "a reader has a share")
					from = append(from, o.Source(p.shards[name].table(offered[name]), pulled[name]))
					to = append(to, o.Destination(c.shards[name].table(pulled[name])))
					p.shards[name].each(pulled[name], func(layer, kv, token, head int) {
						if c.shards[name].has(layer, head) {
							crc = crc32.Update(crc, crc32.MakeTable(crc32.Castagnoli), p.shards[name].vectorAt(layer, kv, token, head))
						}
					})
				}
				for s := range plan.Segments[segment](Plan(from, to)) {
					moved += copy(c.arena[s.Dst:s.Dst+s.Len], p.arena[s.Src:s.Src+s.Len])
				}
				theirs, _ := Checksum(t.Context(), p.arena, from, InTurn)
				ours, _ := Checksum(t.Context(), c.arena, to, InTurn)
				require.Equal(t, []uint32{crc, crc}, []uint32{theirs, ours}, "seed %d", seed)
			}
			// The whole arena is compared, so a byte outside the covered tokens counts too.
			if !bytes.Equal(want, c.arena) || moved != wantBytes {
				t.Fatalf("seed %d: moved %d bytes of %d, or to the wrong places", seed, moved, wantBytes)
			}
		}
	}
}

func llama70B(blocks, blockSize, tp int, order ...string) Spec {
	if order == nil {
		order = Axes
	}
	return Spec{Model: "llama", TPSize: tp, PPSize: 1, Groups: []GroupSpec{{
		Name: DefaultGroup, DType: "bf16", Layers: 80, KVHeads: 8, Vectors: 2, HeadSize: 128, Blocks: blocks, BlockSize: blockSize, Order: order,
	}}}
}

// plainPlan plans so many tokens between two caches of one group.
func plainPlan(src, dst *Geometry, from, to []uint32, tokens int) plan.Plan {
	o, span := Overlaps(src, dst)[0], Span{End: tokens}
	return Plan([]Selection{o.Source(Table{span, from}, span)}, []Selection{o.Destination(Table{span, to})})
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
		p := plainPlan(mustNew(t, c.src), mustNew(t, c.dst), c.from, c.to, 32)
		lengths := map[int]bool{}
		for s := range plan.Segments[segment](p) {
			lengths[s.Len] = true
		}
		assert.Equal(t, map[int]bool{c.want: true}, lengths, c.name)
	}
}

func shuffled(blocks int) (table []uint32) {
	for _, b := range rand.Perm(blocks) {
		table = append(table, uint32(b))
	}
	return table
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
					if encoded, err = proto.Marshal(plainPlan(src, dst, from, to, tokens).Proto()); err != nil {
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
			arena, all := bytes.Repeat([]byte{1}, g.Bytes()), Overlaps(g, g)[0].Destination(Table{Span{End: 32 * 16}, shuffled(32)})
			b.SetBytes(int64(len(arena)))
			for b.Loop() {
				if _, err := Checksum(b.Context(), arena, []Selection{all}, InTurn); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
