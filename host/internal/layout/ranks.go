package layout

import (
	"fmt"
	"slices"
)

// Heads is a run of a model's KV heads, numbered across all ranks.
type Heads struct{ First, Count int }

// A Rank is one of the Size shards of an engine.
type Rank struct{ Index, Size int }

// Rank returns the cache's place in its engine.
func (g *Geometry) Rank() Rank { return Rank{g.TPRank, g.TPSize} }

// Shardable reports whether a model's heads can be dealt out to that many ranks.
func Shardable(kvHeads, ranks int) bool { return kvHeads%ranks == 0 || ranks%kvHeads == 0 }

// heads returns the heads that r holds.
func (r Rank) heads(kvHeads int) Heads {
	return Heads{First: r.Index * kvHeads / r.Size, Count: max(kvHeads/r.Size, 1)}
}

// replicas returns how many ranks of r's engine hold each head.
func (r Rank) replicas(kvHeads int) int { return max(r.Size/kvHeads, 1) }

// Reads returns the heads that a consumer rank reads from a producer rank, which may be none.
// Each head of the consumer's is read from exactly one rank, and the consumers that hold the
// same head are spread over the producers that do.
//
// Both ends of a lease compute this and Settlers on their own, so neither may ever change.
func Reads(kvHeads int, producer, consumer Rank) Heads {
	sources, readers := producer.replicas(kvHeads), consumer.replicas(kvHeads)
	if producer.Index%sources != consumer.Index%readers*sources/readers {
		return Heads{}
	}
	p, c := producer.heads(kvHeads), consumer.heads(kvHeads)
	first, end := max(p.First, c.First), min(p.First+p.Count, c.First+c.Count)
	if first >= end {
		return Heads{}
	}
	return Heads{first, end - first}
}

// Settlers returns the consumer ranks that have a share in a producer rank's lease: those that
// read from it or, if none does, the one that releases it.
func Settlers(kvHeads int, producer Rank, consumers int) []int {
	var ranks []int
	for c := range consumers {
		if Reads(kvHeads, producer, Rank{c, consumers}).Count > 0 {
			ranks = append(ranks, c)
		}
	}
	if ranks == nil {
		return []int{producer.Index * consumers / producer.Size}
	}
	return ranks
}

// WholeProducer returns nil if the geometries are those of every rank of one engine, once each.
func WholeProducer(ranks []*Geometry) error {
	first := ranks[0]
	seen := make([]bool, first.TPSize)
	for _, g := range ranks {
		if g.TPSize != first.TPSize || g.BlockSize != first.BlockSize || !slices.Equal(g.Order, first.Order) {
			return fmt.Errorf("the tickets mix two producers: one has tp_size %d, block_size %d and order %v, another %d, %d and %v",
				first.TPSize, first.BlockSize, first.Order, g.TPSize, g.BlockSize, g.Order)
		}
		seen[g.TPRank] = true
	}
	var missing []int
	for rank, ok := range seen {
		if !ok {
			missing = append(missing, rank)
		}
	}
	for i, g := range ranks {
		if slices.ContainsFunc(ranks[:i], func(o *Geometry) bool { return o.TPRank == g.TPRank }) {
			return fmt.Errorf("two tickets are from rank %d of the producer's %d, and ranks %v are missing", g.TPRank, g.TPSize, missing)
		}
	}
	if missing != nil {
		return fmt.Errorf("the producer has %d ranks, and the tickets of ranks %v are missing", first.TPSize, missing)
	}
	return nil
}
