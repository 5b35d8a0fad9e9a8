// Package plan is the compact form of a list of copies between two arenas.
//
// A plan is a list of runs, and a run is one segment repeated by the nested loops of a shape.
// The planner makes a run for each stretch of tokens that shares a block on both sides, and the
// loops walk the layers, K and V, and whatever else is not contiguous. So a plan's size grows
// with a request's blocks alone, and segments exist only while they are being copied.
package plan

import "iter"

// maxLoops bounds the depth of a shape. A cache needs four.
const maxLoops = 8

// maxSliceRuns bounds the runs of a slice, and with them the size of its encoding.
const maxSliceRuns = 4096

// A Loop repeats what is inside it Count times, moving on by Src and Dst bytes each time.
type Loop struct{ Count, Src, Dst int }

// A Shape is a nest of loops, outermost first.
type Shape []Loop

// Segments returns how many segments the shape makes of a run.
func (s Shape) Segments() int {
	n := 1
	for _, l := range s {
		n *= l.Count
	}
	return n
}

// A Run is a segment and the index of the shape that repeats it.
type Run struct{ Src, Dst, Len, Shape int }

// A Plan is a window on the stream that its runs' segments make when laid end to end.
// Plans share their lists, which never change once built.
type Plan struct {
	SrcRegion, DstRegion int

	Runs   []Run
	Shapes []Shape
	Skip   int // bytes of the first run that are not part of the plan
	Bytes  int
}

// Add appends a run. One that continues the last run on both sides is merged into it.
func (p *Plan) Add(r Run) {
	p.Bytes += p.size(r)
	if n := len(p.Runs); n > 0 {
		last := &p.Runs[n-1]
		if last.Shape == r.Shape && last.Src+last.Len == r.Src && last.Dst+last.Len == r.Dst {
			last.Len += r.Len
			return
		}
	}
	p.Runs = append(p.Runs, r)
}

func (p *Plan) size(r Run) int { return r.Len * p.Shapes[r.Shape].Segments() }

// Cut splits off a slice of at most n bytes, where n is positive. It takes time in proportion
// to the runs of the slice.
func (p Plan) Cut(n int) (slice, rest Plan) {
	slice, rest = p, p
	n = min(n, p.Bytes)
	taken, runs := 0, 0
	for taken < n && runs < maxSliceRuns {
		runs++
		left := p.size(rest.Runs[0]) - rest.Skip
		if left > n-taken {
			rest.Skip += n - taken
			taken = n
			break
		}
		taken += left
		rest.Runs, rest.Skip = rest.Runs[1:], 0
	}
	slice.Runs, slice.Bytes = p.Runs[:runs], taken
	rest.Bytes -= taken
	return slice, rest
}

// Segments expands p in order. The caller names the segment type, so that the SDK can yield
// its own at no cost.
func Segments[S ~struct{ Src, Dst, Len int }](p Plan) iter.Seq[S] {
	return func(yield func(S) bool) {
		skip, left := p.Skip, p.Bytes
		for _, r := range p.Runs {
			var o odometer
			o.start(p.Shapes[r.Shape], r, skip/r.Len)
			skip %= r.Len
			for more := true; more && left > 0; more = o.carry() {
				src, dst := o.src, o.dst
				for n := o.inner.Count - o.first; n > 0 && left > 0; n-- {
					length := min(r.Len-skip, left)
					if !yield(S{src + skip, dst + skip, length}) {
						return
					}
					left -= length
					src, dst, skip = src+o.inner.Src, dst+o.inner.Dst, 0
				}
			}
		}
	}
}

// An odometer counts through a shape's outer loops. The innermost one is left to the caller,
// whose time it dominates.
type odometer struct {
	outer    Shape
	index    [maxLoops]int
	inner    Loop
	first    int // where this pass of the inner loop begins
	src, dst int // the offsets there
}

// start moves to the nth segment of r.
func (o *odometer) start(s Shape, r Run, n int) {
	o.inner = Loop{Count: 1}
	if len(s) > 0 {
		o.outer, o.inner = s[:len(s)-1], s[len(s)-1]
	}
	o.src, o.dst = r.Src, r.Dst
	for i := len(s) - 1; n > 0; i-- {
		o.index[i] = n % s[i].Count
		n /= s[i].Count
		o.src += o.index[i] * s[i].Src
		o.dst += o.index[i] * s[i].Dst
	}
	o.first = o.index[len(o.outer)]
}

// carry moves to the next pass of the inner loop, and reports whether there is one.
func (o *odometer) carry() bool {
	o.src -= o.first * o.inner.Src
	o.dst -= o.first * o.inner.Dst
	o.first = 0
	for i := len(o.outer) - 1; i >= 0; i-- {
		l := o.outer[i]
		if o.index[i]++; o.index[i] < l.Count {
			o.src, o.dst = o.src+l.Src, o.dst+l.Dst
			return true
		}
		o.index[i] = 0
		o.src, o.dst = o.src-(l.Count-1)*l.Src, o.dst-(l.Count-1)*l.Dst
	}
	return false
}

// Passes reports whether a read of size bytes is served beside an earlier one on its connection, and
// not after it. The SDK orders reads by this, and the host foresees their ends by it.
func Passes(size, earlier int) bool { return size <= earlier/4 }
