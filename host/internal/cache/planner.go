package cache

import (
	"cmp"
	"slices"

	"github.com/kvhaul/kvhaul/internal/plan"
)

// A Span is the tokens of a request from Skip up to, and not including, End.
type Span struct{ Skip, End int }

// Empty reports whether the span has no token.
func (s Span) Empty() bool { return s.Skip >= s.End }

// Covers reports whether every token of other is in s.
func (s Span) Covers(other Span) bool {
	return other.Empty() || s.Skip <= other.Skip && other.End <= s.End
}

// A Table is a stretch of a request's block table. Blocks[0] is the request's block number First.
type Table struct {
	First  int
	Blocks []uint32
}

// Entries returns the part of a block table that holds the span's tokens.
func (g *Geometry) Entries(s Span) (first, end int) {
	if first = s.Skip / g.BlockSize; s.Empty() {
		return first, first
	}
	return first, (s.End-1)/g.BlockSize + 1
}

// offset returns where the vector of a token and head lies, in the first layer's keys.
func (g *Geometry) offset(t Table, token, head int) int {
	return int(t.Blocks[token/g.BlockSize-t.First])*g.stride[blockAxis] +
		token%g.BlockSize*g.stride[tokenAxis] +
		(head-g.Rank().heads(g.KVHeads).First)*g.stride[headAxis]
}

// Plan returns the copies that bring a span's tokens from a compatible producer's cache into a
// consumer's, for the heads that the one reads from the other. Both tables must cover the span.
func Plan(src, dst *Geometry, from, to Table, span Span) plan.Plan {
	var p plan.Plan
	heads := Reads(src.KVHeads, src.Rank(), dst.Rank())
	if heads.Count == 0 || span.Empty() {
		return p
	}
	p.Runs = make([]plan.Run, 0, (span.End-span.Skip)/min(src.BlockSize, dst.BlockSize)+2)

	forms := map[int]plan.Run{} // the length and shape of a run, by its number of tokens
	var run plan.Run
	for token, tokens := span.Skip, 0; token < span.End; token += tokens {
		// A run ends where either side's block does.
		n := min(src.BlockSize-token%src.BlockSize, dst.BlockSize-token%dst.BlockSize, span.End-token)
		if n != tokens {
			tokens = n
			var known bool
			if run, known = forms[n]; !known {
				run = form(&p, src, dst, n, heads.Count)
				forms[n] = run
			}
		}
		run.Src, run.Dst = src.offset(from, token, heads.First), dst.offset(to, token, heads.First)
		p.Add(run)
	}
	return p
}

// form returns the length and shape of a run of so many tokens and heads, with segments as long
// as the two layouts allow. It adds the shape to p if that is new.
func form(p *plan.Plan, src, dst *Geometry, tokens, heads int) plan.Run {
	var loops plan.Shape
	for axis, count := range [5]int{layerAxis: src.Layers, kvAxis: src.size[kvAxis], tokenAxis: tokens, headAxis: heads} {
		if count > 1 {
			loops = append(loops, plan.Loop{Count: count, Src: src.stride[axis], Dst: dst.stride[axis]})
		}
	}
	// Innermost first, in the destination's order, so that stores go forward through memory.
	slices.SortFunc(loops, func(a, b plan.Loop) int { return cmp.Compare(a.Dst, b.Dst) })

	length := src.vector
	var shape plan.Shape
	for _, l := range loops {
		switch last := len(shape) - 1; {
		case l.Src == length && l.Dst == length:
			length *= l.Count
		case last >= 0 && l.Src == shape[last].Count*shape[last].Src && l.Dst == shape[last].Count*shape[last].Dst:
			shape[last].Count *= l.Count
		default:
			shape = append(shape, l)
		}
	}
	slices.Reverse(shape)

	index := slices.IndexFunc(p.Shapes, func(s plan.Shape) bool { return slices.Equal(s, shape) })
	if index < 0 {
		index, p.Shapes = len(p.Shapes), append(p.Shapes, shape)
	}
	return plan.Run{Len: length, Shape: index}
}
