package sim

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

const vector = 4 // bytes

// drawModel returns the groups of a model, and the TP sizes that suit it. Half of them are plain.
func (r *run) drawModel() (groups []layout.GroupSpec, tpSizes []int) {
	heads := pick(r, []int{1, 2, 6})
	r.plain = r.chance(2)
	for i := range pick(r, []int{1, 2, 3}) {
		g := layout.GroupSpec{Name: fmt.Sprint("g", i), DType: "float32", HeadSize: 1, Layers: 1 + r.IntN(3), KVHeads: heads, Vectors: 1 + r.IntN(2)}
		if r.plain {
			if g.Name = layout.DefaultGroup; heads > 1 {
				g.Vectors = 2
			}
			groups = append(groups, g)
			break
		}
		g.KVHeads = pick(r, []int{1, heads})
		groups = append(groups, g)
	}
	return groups, map[int][]int{1: {1, 1, 2, 3}, 2: {1, 1, 2, 4}, 6: {1, 1, 2, 3}}[heads]
}

// drawStages cuts a model into stages, unevenly, each laid out in its own way. A stage has the groups
// in any order, and may leave out any but the first if it holds no layer of it.
func (r *run) drawStages(model []layout.GroupSpec, count int) [][]layout.GroupSpec {
	stages := make([][]layout.GroupSpec, count)
	for i, g := range model {
		first := 0
		for s := range stages {
			end := g.Layers
			if s < count-1 {
				end = first + r.IntN(g.Layers-first+1)
			}
			g.LayerRange, g.BlockSize, g.Order = []int{first, end}, 1+r.IntN(4), slices.Clone(layout.Axes)
			g.Blocks = 8 + 40/g.BlockSize
			shuffle(r, g.Order)
			if i == 0 || first < end || r.chance(2) {
				stages[s] = append(stages[s], g)
			}
			first = end
		}
	}
	for _, groups := range stages {
		shuffle(r, groups)
	}
	return stages
}

func shuffle[T any](r *run, all []T) {
	r.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
}

// An extent is a request's tokens in one of its host's groups.
type extent struct {
	group  *layout.Group
	span   layout.Span
	blocks []int // from token 0; nil until they are allocated
}

// vectors calls visit with the index and the right value of each of a request's vectors.
func (q *request) vectors(visit func(index int, value uint32)) {
	rank := q.host.node.cache.Rank
	for _, e := range q.extents {
		g, first := e.group, e.group.LayerRange[0]
		sizes := map[string]int{"layer": g.LayerRange[1] - first, "kv": g.Vectors, "block": g.Blocks, "token": g.BlockSize, "head": max(g.KVHeads/rank.Size, 1)}
		stride := func(axis string) int {
			n := 1
			for _, inner := range g.Order[slices.Index(g.Order, axis)+1:] {
				n *= sizes[inner]
			}
			return n
		}
		layers, kvs, blocks, tokens, heads := stride("layer"), stride("kv"), stride("block"), stride("token"), stride("head")
		name := int(g.Name[1] & 3)
		for layer := range sizes["layer"] {
			for k := range g.Vectors {
				for token := e.span.Skip; token < e.span.End; token++ {
					for head := range sizes["head"] {
						index := g.Offset/vector + layer*layers + k*kvs + e.blocks[token/g.BlockSize]*blocks + token%g.BlockSize*tokens + head*heads
						visit(index, uint32(q.number<<24|name<<20|(first+layer)<<17|k<<16|token<<8|(rank.Index*g.KVHeads/rank.Size+head)))
					}
				}
			}
		}
	}
}

func (h *host) put(index int, value uint32) {
	binary.LittleEndian.PutUint32(h.arena[index*vector:], value)
}

// allocate gives q a block table for each extent, unless too few blocks are free.
func (h *host) allocate(q *request) bool {
	for _, e := range q.extents {
		if first, end := e.group.Entries(e.span); end-first > len(h.free[e.group.Index]) {
			return false
		}
	}
	for i, e := range q.extents {
		first, end := e.group.Entries(e.span)
		free := &h.free[e.group.Index]
		rest := len(*free) - (end - first)
		q.extents[i].blocks, *free = append(slices.Repeat([]int{-1}, first), (*free)[rest:]...), (*free)[:rest]
	}
	q.allocated = true
	return true
}

func (h *host) release(q *request) {
	for _, e := range q.extents {
		h.free[e.group.Index] = append(h.free[e.group.Index], e.used()...)
	}
}

func (e extent) used() []int {
	return slices.DeleteFunc(slices.Clone(e.blocks), func(b int) bool { return b < 0 })
}

// asked returns q's extents as the ledger takes them. With toOfferEnd, a pull leaves the last token out.
func (q *request) asked(toOfferEnd bool) (all []core.Extent) {
	for _, e := range q.extents {
		asked := core.Extent{Group: e.group.Name, Blocks: e.blocks, Span: e.span}
		if q.host.plain {
			asked.Group = ""
		}
		if toOfferEnd {
			asked.End, asked.ToOfferEnd = 0, true
		}
		all = append(all, asked)
	}
	return all
}
