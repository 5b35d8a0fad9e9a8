package conformance

import (
	"iter"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

type segment struct{ Src, Dst, Len int }

func (s segment) destination() span { return span{s.Dst, s.Dst + s.Len} }

func segments(p plan.Plan) iter.Seq[segment] { return plan.Segments[segment](p) }

// list returns the plan of the given segments.
func list(segments ...segment) plan.Plan {
	p := plan.Plan{Shapes: []plan.Shape{nil}}
	for _, s := range segments {
		p.Add(plan.Run{Src: s.Src, Dst: s.Dst, Len: s.Len})
	}
	return p
}

// scatter returns a plan that fills dst, in random order, with pieces from anywhere in src.
// Their lengths lie between shortest and longest, and each has gap untouched bytes after it.
func (r *rig) scatter(src, dst span, shortest, longest, gap int) plan.Plan {
	var pieces []segment
	for at := dst.from; ; {
		n := shortest + r.rand.IntN(longest-shortest+1)
		if at+n+gap > dst.to {
			break
		}
		pieces = append(pieces, segment{src.from + r.rand.IntN(src.size()-n+1), at, n})
		at += n + gap
	}
	r.rand.Shuffle(len(pieces), func(i, j int) { pieces[i], pieces[j] = pieces[j], pieces[i] })
	return list(pieces...)
}

// blocks returns a plan like an engine's, which fills dst with pieces of 32 KiB from src.
func (r *rig) blocks(src, dst span) plan.Plan { return r.scatter(src, dst, 32*kib, 32*kib, 64) }
