package layout

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// A Rank is one of the Size shards of a stage, or one of the Size stages of an engine.
type Rank struct{ Index, Size int }

// Valid reports whether r is one of at most MaxRanks.
func (r Rank) Valid() bool { return 0 <= r.Index && r.Index < r.Size && r.Size <= MaxRanks }

// Shardable reports whether a model's heads can be dealt out to that many ranks.
func Shardable(kvHeads, ranks int) bool { return kvHeads%ranks == 0 || ranks%kvHeads == 0 }

// heads returns the heads that r holds.
func (r Rank) heads(kvHeads int) Range {
	first := r.Index * kvHeads / r.Size
	return Range{first, first + max(kvHeads/r.Size, 1)}
}

// replicas returns how many ranks of r's stage hold each head.
func (r Rank) replicas(kvHeads int) int { return max(r.Size/kvHeads, 1) }

// headsRead returns the heads that a consumer rank reads from a producer rank, which may be none.
// Each head of the consumer's is read from exactly one rank, and the consumers that hold the
// same head are spread over the producers that do. If those take turns, it may be any of them.
func headsRead(kvHeads int, takeTurns bool, producer, consumer Rank) Range {
	sources, readers := producer.replicas(kvHeads), consumer.replicas(kvHeads)
	if !takeTurns && producer.Index%sources != consumer.Index%readers*sources/readers {
		return Range{}
	}
	return producer.heads(kvHeads).intersect(consumer.heads(kvHeads))
}

// An Overlap is the part of one group that a consumer rank reads from a producer rank.
type Overlap struct {
	Src, Dst      *Group
	layers, heads Range
}

// A Piece identifies what an Overlap covers. Only producer ranks that take turns have equal ones.
type Piece struct {
	group         *Group
	layers, heads Range
}

// Piece returns what o covers.
func (o Overlap) Piece() Piece { return Piece{o.Dst, o.layers, o.heads} }

// Overlaps returns all that a consumer rank reads from a compatible producer rank, in the order of the producer's
// groups. Both ends of a lease compute this on their own, so a change to it needs a new protocol number.
func Overlaps(producer, consumer *Geometry) (all []Overlap) {
	for _, src := range producer.Groups {
		if dst := consumer.Group(src.Name); dst != nil {
			o := Overlap{src, dst, src.layers.intersect(dst.layers), headsRead(src.KVHeads, src.TakeTurns, producer.Rank, consumer.Rank)}
			if o.layers.Len() > 0 && o.heads.Len() > 0 {
				all = append(all, o)
			}
		}
	}
	return all
}

// Settlers returns the ranks of a consumer's stage that have a share in a producer rank's lease. Those are the
// ranks that need some of its heads. If none does, one rank is named to release the lease. They have a share in
// every stage of the consumer, because the producer cannot know which layers a stage has before that stage has
// said hello.
func Settlers(producer *Geometry, consumers int) []int {
	var ranks []int
	for c := range consumers {
		if slices.ContainsFunc(producer.Groups, func(g *Group) bool {
			return headsRead(g.KVHeads, g.TakeTurns, producer.Rank, Rank{c, consumers}).Len() > 0
		}) {
			ranks = append(ranks, c)
		}
	}
	if ranks == nil {
		return []int{producer.Rank.Index * consumers / producer.Rank.Size}
	}
	return ranks
}

// WholeProducer checks that the geometries are those of every rank of one engine, once each. It
// returns one of them for each stage.
func WholeProducer(ranks []*Geometry) (stages []*Geometry, err error) {
	first := ranks[0]
	stages = make([]*Geometry, first.Stage.Size)
	tickets := make([]int, first.Stage.Size*first.Rank.Size)
	for _, g := range ranks {
		if g.Rank.Size != first.Rank.Size || g.Stage.Size != first.Stage.Size {
			return nil, fmt.Errorf("the tickets mix two producers: one has tp_size %d and pp_size %d, another %d and %d",
				first.Rank.Size, first.Stage.Size, g.Rank.Size, g.Stage.Size)
		}
		stage := &stages[g.Stage.Index]
		if *stage = cmp.Or(*stage, g); *stage != g {
			if err := cmp.Or(sameLayout(*stage, g), sameLayout(g, *stage)); err != nil {
				return nil, fmt.Errorf("the tickets mix two producers: %w", err)
			}
		}
		tickets[g.Stage.Index*g.Rank.Size+g.Rank.Index]++
	}

	name := func(i int) string {
		if len(stages) == 1 {
			return fmt.Sprint(i)
		}
		return fmt.Sprintf("%d of stage %d", i%first.Rank.Size, i/first.Rank.Size)
	}
	var missing []string
	for i, n := range tickets {
		if n == 0 {
			missing = append(missing, name(i))
		}
	}
	if i := slices.IndexFunc(tickets, func(n int) bool { return n > 1 }); i >= 0 {
		return nil, fmt.Errorf("two tickets are from rank %s, and of the producer's %d ranks [%s] are missing", name(i), len(tickets), strings.Join(missing, ", "))
	}
	if missing != nil {
		return nil, fmt.Errorf("the producer has %d ranks, and the tickets of ranks [%s] are missing", len(tickets), strings.Join(missing, ", "))
	}
	return stages, nil
}

// sameLayout returns an error unless other, which is another rank of the same stage, has the same groups as g.
func sameLayout(g, other *Geometry) error {
	for _, a := range g.Groups {
		b := other.Group(a.Name)
		if b == nil {
			return fmt.Errorf("only one has the group %s", a.Name)
		}
		if a.TakeTurns != b.TakeTurns {
			return fmt.Errorf("only one has take_turns for the group %s", a.Name)
		}
		if a.BlockSize != b.BlockSize || a.layers != b.layers || !slices.Equal(a.Order, b.Order) {
			return fmt.Errorf("for the group %s one has block_size %d, layer_range %v and order %v, another %d, %v and %v",
				a.Name, a.BlockSize, a.LayerRange, a.Order, b.BlockSize, b.LayerRange, b.Order)
		}
	}
	return nil
}

// CoveredBy returns nil if each of g's layers is in exactly one of a producer's stages.
func (g *Group) CoveredBy(stages []*Geometry) error {
	parts, known := make([]Range, 0, 8), false
	for _, stage := range stages {
		if theirs := stage.Group(g.Name); theirs != nil {
			known = true
			if part := theirs.layers.intersect(g.layers); part.Len() > 0 {
				parts = append(parts, part)
			}
		}
	}
	if !known {
		return fmt.Errorf("the producer has no group %s", g.Name)
	}
	slices.SortFunc(parts, func(a, b Range) int { return cmp.Compare(a.First, b.First) })
	next := g.layers.First
	for _, part := range parts {
		if part.First < next {
			return fmt.Errorf("two of the producer's stages hold layer %d of the group %s: check their layer_range", part.First, g.Name)
		} else if part.First == next {
			next = part.End
		}
	}
	if next < g.layers.End {
		return fmt.Errorf("none of the producer's stages holds layer %d of the group %s", next, g.Name)
	}
	return nil
}
