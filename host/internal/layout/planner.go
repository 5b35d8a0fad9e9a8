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

// A Table is some of a request's tokens in one group, and the blocks that hold them.
type Table struct {
	Span
	Blocks []uint32
}

// Entries returns the part of a block table that holds the span's tokens.
func (g *Group) Entries(s Span) (first, end int) {
	if first = s.Skip / g.BlockSize; s.Empty() {
		return first, first
	}
	return first, (s.End-1)/g.BlockSize + 1
}

// A Selection is some vectors of one group: a span's tokens, in some of its layers and heads.
type Selection struct {
	group         *Group
	layers, heads Range
	table         Table // it covers span
	span          Span
}

// Source selects the producer's side of the overlap, for tokens that the table covers.
func (o Overlap) Source(t Table, tokens Span) Selection {
	return Selection{o.Src, o.layers, o.heads, t, tokens}
}

// Destination selects the consumer's side of the overlap, for the table's tokens.
func (o Overlap) Destination(t Table) Selection {
	return Selection{o.Dst, o.layers, o.heads, t, t.Span}
}

// Bytes returns the size of the selected vectors.
func (s Selection) Bytes() int {
	return max(s.span.End-s.span.Skip, 0) * s.layers.Len() * s.heads.Len() * s.group.Vectors * s.group.vector
}

// A cursor walks through a request's tokens. It counts its way from block to block, since a division for each step
// would take most of the planner's time.
type cursor struct {
	g        *Group
	blocks   []uint32 // from the present one on
	position int
	base     int // the offset of the first layer and head
}

// cursor starts at the first token of a selection that has one.
func (s Selection) cursor() cursor {
	g, token := s.group, s.span.Skip
	return cursor{
		g: g, blocks: s.table.Blocks[token/g.BlockSize-s.table.Skip/g.BlockSize:], position: token % g.BlockSize,
		base: g.Offset + (s.layers.First-g.layers.First)*g.stride[layerAxis] + (s.heads.First-g.heads.First)*g.stride[headAxis],
	}
}

// offset returns where the vector of the present token lies, in the first layer's keys.
func (c *cursor) offset() int {
	return int(c.blocks[0])*c.g.stride[blockAxis] + c.position*c.g.stride[tokenAxis] + c.base
}

// left returns how many tokens the present block still has.
func (c *cursor) left() int { return c.g.BlockSize - c.position }

// advance moves on by at most left tokens.
func (c *cursor) advance(tokens int) {
	if c.position += tokens; c.position == c.g.BlockSize {
		c.blocks, c.position = c.blocks[1:], 0
	}
}

// Plan returns the copies that fill each of a consumer's selections from the producer's selection
// at the same index: the two sides of one overlap, for the same tokens.
func Plan(from, to []Selection) (p plan.Plan) {
	runs := 0
	for i, s := range to {
		runs += max(s.span.End-s.span.Skip, 0)/min(from[i].group.BlockSize, s.group.BlockSize) + 2
	}
	p.Runs = make([]plan.Run, 0, runs)
	for i := range to {
		if !to[i].span.Empty() {
			addRuns(&p, from[i], to[i])
		}
	}
	return p
}

func addRuns(p *plan.Plan, from, to Selection) {
	forms := map[int]plan.Run{} // the length and shape of a run, by its number of tokens
	var run plan.Run
	s, d := from.cursor(), to.cursor()
	for left, tokens := to.span.End-to.span.Skip, 0; left > 0; left -= tokens {
		// A run ends where either side's block does.
		if n := min(s.left(), d.left(), left); n != tokens {
			tokens = n
			var known bool
			if run, known = forms[n]; !known {
				run = form(p, from.group, to.group, to.layers.Len(), n, to.heads.Len())
				forms[n] = run
			}
		}
		run.Src, run.Dst = s.offset(), d.offset()
		p.Add(run)
		s.advance(tokens)
		d.advance(tokens)
	}
}

// form returns the length and shape of a run of so many layers, tokens and heads, with segments
// as long as the two layouts allow. It adds the shape to p if that is new.
func form(p *plan.Plan, src, dst *Group, layers, tokens, heads int) plan.Run {
	var loops plan.Shape
	for axis, count := range [5]int{layerAxis: layers, kvAxis: src.Vectors, tokenAxis: tokens, headAxis: heads} {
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
