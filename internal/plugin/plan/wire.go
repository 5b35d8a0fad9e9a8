package plan

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// limit is above every number in a valid plan, and low enough that their sums cannot overflow.
const limit = 1 << 56

// Proto returns the plan as it is sent, with only the shapes that its runs use.
func (p Plan) Proto() *pluginpb.Plan {
	m := &pluginpb.Plan{
		SrcRegion: uint32(p.SrcRegion), DstRegion: uint32(p.DstRegion),
		Skip: uint64(p.Skip), Length: uint64(p.Bytes),
		Runs: make([]uint64, 0, 4*len(p.Runs)),
	}
	sent := make([]uint64, len(p.Shapes)) // one more than each shape's index in m
	for _, r := range p.Runs {
		if sent[r.Shape] == 0 {
			loops := make([]uint64, 0, 3*len(p.Shapes[r.Shape]))
			for _, l := range p.Shapes[r.Shape] {
				loops = append(loops, uint64(l.Count), uint64(l.Src), uint64(l.Dst))
			}
			m.Shapes = append(m.Shapes, &pluginpb.Shape{Loops: loops})
			sent[r.Shape] = uint64(len(m.Shapes))
		}
		m.Runs = append(m.Runs, uint64(r.Src), uint64(r.Dst), uint64(r.Len), sent[r.Shape]-1)
	}
	return m
}

// FromProto reads an untrusted plan. What it returns is safe to cut and expand, but has yet
// to be checked against the arenas: see Reach.
func FromProto(m *pluginpb.Plan) (Plan, error) {
	p := Plan{SrcRegion: int(m.GetSrcRegion()), DstRegion: int(m.GetDstRegion())}
	p.Shapes = make([]Shape, len(m.GetShapes()))
	for i, s := range m.GetShapes() {
		var err error
		if p.Shapes[i], err = shapeFromProto(s.GetLoops()); err != nil {
			return Plan{}, fmt.Errorf("bad plan: shape %d %w", i, err)
		}
	}

	runs := m.GetRuns()
	if len(runs)%4 != 0 {
		return Plan{}, errors.New("bad plan: its last run is cut short")
	}
	p.Runs = make([]Run, len(runs)/4)
	var first, last, total uint64
	for i := range p.Runs {
		src, dst, length, shape := runs[4*i], runs[4*i+1], runs[4*i+2], runs[4*i+3]
		if shape >= uint64(len(p.Shapes)) {
			return Plan{}, fmt.Errorf("bad plan: run %d names shape %d of %d", i, shape, len(p.Shapes))
		}
		last = product(length, uint64(p.Shapes[shape].Segments()))
		if total += last; length == 0 || src >= limit || dst >= limit || total >= limit {
			return Plan{}, fmt.Errorf("bad plan: run %d is empty or too large", i)
		}
		if i == 0 {
			first = last
		}
		p.Runs[i] = Run{Src: int(src), Dst: int(dst), Len: int(length), Shape: int(shape)}
	}

	skip, length := m.GetSkip(), m.GetLength()
	empty := total == 0 && skip == 0 && length == 0
	if !empty && (skip >= first || length > total-skip || skip+length <= total-last) {
		return Plan{}, fmt.Errorf("bad plan: %d bytes after the first %d do not span its runs of %d bytes", length, skip, total)
	}
	p.Skip, p.Bytes = int(skip), int(length)
	return p, nil
}

func shapeFromProto(loops []uint64) (Shape, error) {
	if len(loops)%3 != 0 || len(loops) > 3*maxLoops {
		return nil, fmt.Errorf("has %d numbers, not three for each of at most %d loops", len(loops), maxLoops)
	}
	s := make(Shape, len(loops)/3)
	segments := uint64(1)
	for i := range s {
		count, src, dst := loops[3*i], loops[3*i+1], loops[3*i+2]
		segments = product(segments, count)
		if segments == 0 || segments >= limit || product(count, max(src, dst)) >= limit {
			return nil, errors.New("is empty or too large")
		}
		s[i] = Loop{Count: int(count), Src: int(src), Dst: int(dst)}
	}
	return s, nil
}

// product returns a*b, or limit if that is less.
func product(a, b uint64) uint64 {
	hi, lo := bits.Mul64(a, b)
	if hi != 0 {
		return limit
	}
	return min(lo, limit)
}

// Reach returns the sizes that the source and the destination need to hold the plan's runs.
func (p Plan) Reach() (src, dst int) {
	for _, r := range p.Runs {
		s, d := r.Src+r.Len, r.Dst+r.Len
		for _, l := range p.Shapes[r.Shape] {
			s, d = s+(l.Count-1)*l.Src, d+(l.Count-1)*l.Dst
		}
		src, dst = max(src, s), max(dst, d)
	}
	return src, dst
}
