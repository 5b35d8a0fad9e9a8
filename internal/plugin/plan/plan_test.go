package plan

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

type segment struct{ Src, Dst, Len int }

func randomPlan(r *rand.Rand) Plan {
	var p Plan
	for range 1 + r.IntN(3) {
		var s Shape
		for range r.IntN(4) {
			s = append(s, Loop{Count: 1 + r.IntN(4), Src: r.IntN(100), Dst: r.IntN(100)})
		}
		p.Shapes = append(p.Shapes, s)
	}
	for range 1 + r.IntN(6) {
		p.Add(Run{Src: r.IntN(1000), Dst: r.IntN(1000), Len: 1 + r.IntN(9), Shape: r.IntN(len(p.Shapes))})
	}
	return p
}

// byteByByte lists each byte's source and destination.
func byteByByte(segments []segment) (pairs [][2]int) {
	for _, s := range segments {
		for i := range s.Len {
			pairs = append(pairs, [2]int{s.Src + i, s.Dst + i})
		}
	}
	return pairs
}

// expand is the definition of a whole plan, written as plainly as possible.
func expand(p Plan) (all []segment) {
	var walk func(s Shape, at segment)
	walk = func(s Shape, at segment) {
		if len(s) == 0 {
			all = append(all, at)
			return
		}
		for i := range s[0].Count {
			walk(s[1:], segment{at.Src + i*s[0].Src, at.Dst + i*s[0].Dst, at.Len})
		}
	}
	for _, r := range p.Runs {
		walk(p.Shapes[r.Shape], segment{r.Src, r.Dst, r.Len})
	}
	return all
}

func TestSlicesSentOverTheWireAddUpToThePlan(t *testing.T) {
	for seed := range uint64(1000) {
		r := rand.New(rand.NewPCG(seed, 0))
		whole := randomPlan(r)
		var got []segment
		for rest := whole; rest.Bytes > 0; {
			most := 1 + r.IntN(60)
			var slice Plan
			slice, rest = rest.Cut(most)
			require.True(t, slice.Bytes > 0 && slice.Bytes <= most, "seed %d", seed)
			received, err := FromProto(slice.Proto())
			require.NoError(t, err, "seed %d", seed)
			got = slices.AppendSeq(got, Segments[segment](received))
		}
		require.True(t, slices.Equal(byteByByte(expand(whole)), byteByByte(got)), "seed %d", seed)
	}
}

func TestReachIsTheEndOfTheFarthestSegment(t *testing.T) {
	for seed := range uint64(200) {
		p := randomPlan(rand.New(rand.NewPCG(seed, 1)))
		var want [2]int
		for _, s := range expand(p) {
			want = [2]int{max(want[0], s.Src+s.Len), max(want[1], s.Dst+s.Len)}
		}
		src, dst := p.Reach()
		require.Equal(t, want, [2]int{src, dst}, "seed %d", seed)
	}
}

func TestASliceHasABoundedNumberOfRuns(t *testing.T) {
	p := Plan{Shapes: []Shape{nil}}
	for i := range 3 * maxSliceRuns {
		p.Add(Run{Src: 2 * i, Dst: 2 * i, Len: 1})
	}
	slice, rest := p.Cut(1 << 20)
	assert.Len(t, slice.Runs, maxSliceRuns)
	assert.Equal(t, 2*maxSliceRuns, rest.Bytes)
}

func TestExpandingAllocatesNothingForEachSegment(t *testing.T) {
	p := Plan{Shapes: []Shape{{{Count: 100, Src: 4096, Dst: 4096}, {Count: 100, Src: 16, Dst: 32}}}}
	for i := range 10 {
		p.Add(Run{Src: i << 20, Dst: i << 20, Len: 8})
	}
	var bytes int
	allocs := testing.AllocsPerRun(1, func() {
		bytes = 0
		for s := range Segments[segment](p) {
			bytes += s.Len
		}
	})
	assert.Equal(t, p.Bytes, bytes)
	assert.Less(t, allocs, 5.0)
}

func TestBadPlansAreRefused(t *testing.T) {
	flat := []*pluginpb.Shape{{}}
	shape := func(loops ...uint64) []*pluginpb.Shape { return []*pluginpb.Shape{{Loops: loops}} }
	for name, m := range map[string]*pluginpb.Plan{
		"half a run":             {Runs: []uint64{0, 0, 1}, Shapes: flat, Length: 1},
		"no such shape":          {Runs: []uint64{0, 0, 1, 1}, Shapes: flat, Length: 1},
		"empty run":              {Runs: []uint64{0, 0, 0, 0}, Shapes: flat},
		"negative as an int":     {Runs: []uint64{1 << 63, 0, 1, 0}, Shapes: flat, Length: 1},
		"size overflows":         {Runs: []uint64{0, 0, 1 << 40, 0}, Shapes: shape(1<<24, 0, 0), Length: 1},
		"stride overflows":       {Runs: []uint64{0, 0, 1, 0}, Shapes: shape(3, 1<<63, 0), Length: 3},
		"empty loop":             {Runs: []uint64{0, 0, 1, 0}, Shapes: shape(0, 1, 1), Length: 1},
		"half a loop":            {Runs: []uint64{0, 0, 1, 0}, Shapes: shape(1, 1), Length: 1},
		"too deep":               {Runs: []uint64{0, 0, 1, 0}, Shapes: shape(slices.Repeat([]uint64{1}, 27)...), Length: 1},
		"longer than its runs":   {Runs: []uint64{0, 0, 4, 0}, Shapes: flat, Skip: 1, Length: 4},
		"skips its first run":    {Runs: []uint64{0, 0, 4, 0, 9, 9, 4, 0}, Shapes: flat, Skip: 4, Length: 4},
		"ends before a last run": {Runs: []uint64{0, 0, 4, 0, 9, 9, 4, 0}, Shapes: flat, Length: 4},
		"length without runs":    {Length: 1},
	} {
		_, err := FromProto(m)
		assert.ErrorContains(t, err, "bad plan", name)
	}
}

// Whatever is accepted must stay within the reach that it is checked by.
func FuzzFromProto(f *testing.F) {
	for seed := range uint64(8) {
		slice, _ := randomPlan(rand.New(rand.NewPCG(seed, 2))).Cut(50)
		data, err := proto.Marshal(slice.Proto())
		require.NoError(f, err)
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var m pluginpb.Plan
		if proto.Unmarshal(data, &m) != nil {
			return
		}
		p, err := FromProto(&m)
		if err != nil {
			return
		}
		src, dst := p.Reach()
		slice, _ := p.Cut(10_000)
		bytes := 0
		for s := range Segments[segment](slice) {
			if s.Len <= 0 || s.Src < 0 || s.Dst < 0 || s.Src+s.Len > src || s.Dst+s.Len > dst {
				t.Fatalf("%+v is outside the reach %d, %d", s, src, dst)
			}
			bytes += s.Len
		}
		require.Equal(t, slice.Bytes, bytes)
	})
}
