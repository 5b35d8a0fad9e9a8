package layout

import (
	"cmp"
	"slices"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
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

// A cursor walks through a request's tokens without dividing, which would take most of the time.
type cursor struct {
	g      *Geometry
	blocks []uint32 // from the present one on
	slot   int
	head   int // its offset
}

func (g *Geometry) cursor(t Table, token, head int) cursor {
	return cursor{
		g: g, blocks: t.Blocks[token/g.BlockSize-t.First:], slot: token % g.BlockSize,
		head: (head - g.Rank().heads(g.KVHeads).First) * g.stride[headAxis],
	}
}

// offset returns where the vector of the present token lies, in the first layer's keys.
func (c *cursor) offset() int {
	return int(c.blocks[0])*c.g.stride[blockAxis] + c.slot*c.g.stride[tokenAxis] + c.head
}

// left returns how many tokens the present block still has.
func (c *cursor) left() int { return c.g.BlockSize - c.slot }

// advance moves on by at most left tokens.
func (c *cursor) advance(tokens int) {
	if c.slot += tokens; c.slot == c.g.BlockSize {
		c.blocks, c.slot = c.blocks[1:], 0
	}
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
	s, d := src.cursor(from, span.Skip, heads.First), dst.cursor(to, span.Skip, heads.First)
	for left, tokens := span.End-span.Skip, 0; left > 0; left -= tokens {
		// A run ends where either side's block does.
		if n := min(s.left(), d.left(), left); n != tokens {
			tokens = n
			var known bool
			if run, known = forms[n]; !known {
				run = form(&p, src, dst, n, heads.Count)
				forms[n] = run
			}
		}
		run.Src, run.Dst = s.offset(), d.offset()
		p.Add(run)
		s.advance(tokens)
		d.advance(tokens)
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
