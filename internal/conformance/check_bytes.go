package conformance

import (
	"syscall"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/memory/quota"
	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

var byteChecks = []Check{
	{Name: "sizes", run: checkSizes,
		Rule: "A segment arrives exactly, at each power of two from 1 byte to 8 MiB and one byte to either side."},
	{Name: "large", run: checkLarge,
		Rule: "One segment of 256 MiB arrives exactly."},
	{Name: "unaligned", run: checkUnaligned,
		Rule: "Segments arrive exactly at every alignment of source and destination."},
	{Name: "edges", run: checkEdges,
		Rule: "The first and last bytes of both arenas can be used, whatever the arenas' sizes."},
	{Name: "past-4gib", run: checkPast4GiB,
		Rule: "Offsets beyond 2 GiB and 4 GiB work on both sides."},
	{Name: "small-segments", run: checkSmallSegments,
		Rule: "One read of 100,000 small segments arrives exactly."},
	{Name: "segment-counts", run: checkSegmentCounts,
		Rule: "A read arrives exactly however many segments it has, from 1 to 140,000 of a byte or two."},
	{Name: "contents", run: checkContents,
		Rule: "Runs of zeros or of any other byte arrive like the rest, and so do bytes that one read takes twice."},
	{Name: "strided", run: checkStrided,
		Rule: "A plan with nested loops arrives exactly."},
	{Name: "guard-bytes", run: checkGuardBytes,
		Rule: "No byte next to a destination is written."},
	{Name: "source-unchanged", run: checkSourceUnchanged,
		Rule: "Being read does not change the source's memory."},
	{Name: "fresh-bytes", run: checkFreshBytes,
		Rule: "A read brings what the source holds now, not what it held at an earlier read or at the dial."},
	{Name: "regions", run: checkRegions,
		Rule: "A plugin that declares AnyRegion reads from and into the regions that a plan names, and no others."},
}

func checkSizes(r *rig) {
	c := r.pair(9 * mib)
	for power := 2; power <= 8*mib; power *= 2 {
		for size := power - 1; size <= power+1; size++ {
			c.copy(list(segment{8 * kib, 4 * kib, size}))
		}
	}
	for size := 1000; size <= 8*mib; size *= 10 {
		for _, n := range []int{size, 3 * size / 2, 3 * size, size / 1000 * 3 * kib} {
			c.copy(list(segment{8 * kib, 4 * kib, n}))
		}
	}
}

func checkLarge(r *rig) { r.pair(258 * mib).copy(list(segment{mib, 4 * kib, 256*mib + 1})) }

func checkUnaligned(r *rig) {
	const line = 64 // a cache line, and the widest vector
	c := r.pair(8 * mib)
	for _, size := range []int{1, 31, 200, 4*kib + 3, 100*kib + 7} {
		stride := (size/line + 3) * line
		for shift := range 4 {
			var pieces []segment
			for i := range line {
				pieces = append(pieces, segment{i*stride + (i*(2*shift+1)+shift)%line, i*stride + i, size})
			}
			c.copy(list(pieces...))
		}
	}
}

func checkEdges(r *rig) {
	const ours, theirs = 2*mib + 4321, 3*mib + 77 // neither is a whole number of pages
	nodes := r.start(r.sink("the reader", ours), r.source("the source", theirs))
	c := nodes[0].dial(nodes[1])
	for _, n := range []int{1, 63, 4 * kib, 32 * kib, mib + 1} {
		c.copy(list(segment{0, 0, n}, segment{theirs - n, ours - n, n}))
		c.copy(list(segment{theirs - n, 0, n}, segment{0, ours - n, n}))
	}
	c.copy(list(segment{theirs - ours, 0, ours}))
}

func checkPast4GiB(r *rig) {
	const size = 4*gib + 2*mib
	pins := r.pinsMemory()
	if free, where := quota.Memory(); pins && free < 2*size+gib {
		r.skipf("the plugin makes whole regions resident, so this needs %s, and %s has %s", arena.Size(2*size+gib), where, arena.Size(free))
	}

	// The first of these is where an offset that has been cut to 32 bits ends up.
	used := []span{{0, 2 * mib}, {2*gib - mib, 2*gib + mib}, {4*gib - mib, size}}
	nodes, err := r.tryStart(r.Options, r.sparse("the reader", size, nil, used), r.sparse("the source", size, used, nil))
	if err != nil && pins {
		r.skipf("the plugin makes whole regions resident, and with %s %v", arena.Size(size), err)
	}
	r.must(err)
	c := nodes[0].dial(nodes[1])

	const n = 64 * kib
	offsets := []int{n, 2*gib - n/2, 2*gib + n, 4*gib - n/2, 4*gib + n, size - n}
	for _, src := range offsets {
		for _, dst := range offsets {
			c.copy(list(segment{src, dst, n}))
		}
	}
	c.copy(plan.Plan{
		Shapes: []plan.Shape{{{Count: 2, Src: 4 * gib, Dst: 4*gib + n}}},
		Runs:   []plan.Run{{Src: n, Dst: 0, Len: n}}, Bytes: 2 * n,
	})
}

// pinsMemory reports whether the plugin makes memory resident that no read touches, as
// registering it with a network card does.
func (r *rig) pinsMemory() bool {
	const size = 32 * mib
	used := []span{{0, mib}}
	nodes := r.start(r.sparse("the reader", size, nil, used), r.sparse("the source", size, used, nil))
	nodes[0].dial(nodes[1]).mustRead()
	pins := false
	for _, n := range nodes {
		n.mayExit.Store(true)
	}
	for _, n := range nodes {
		n.kill()
		info, err := n.arena.File.Stat()
		r.must(err)
		pins = pins || info.Sys().(*syscall.Stat_t).Blocks*512 > size/2
	}
	return pins
}

func checkSmallSegments(r *rig) {
	const count, slot = 100_000, 160
	c := r.pair(count * slot)
	pieces := make([]segment, count)
	for i, at := range r.rand.Perm(count) {
		pieces[i] = segment{r.rand.IntN((count - 1) * slot), at * slot, 1 + r.rand.IntN(slot-1)}
	}
	c.copy(list(pieces...))
}

func checkSegmentCounts(r *rig) {
	c := r.pair(mib)
	counts := []int{100, 500, 1000, 2000, 3 * 1024, 10_000, 140_000}
	for n := 1; n < 35; n++ {
		counts = append(counts, n)
	}
	for power := 64; power <= 8192; power *= 2 {
		counts = append(counts, power-1, power, power+1)
	}
	for _, n := range counts {
		pieces := make([]segment, n)
		for i := range pieces {
			pieces[i] = segment{r.rand.IntN(mib - 2), 3 * i, 1 + i%2}
		}
		c.copy(list(pieces...))
	}
	const n = 140_000 // in one loop, so that they come in one slice
	c.copy(plan.Plan{Shapes: []plan.Shape{{{Count: n, Src: 5, Dst: 3}}}, Runs: []plan.Run{{Len: 2}}, Bytes: 2 * n})
}

func checkContents(r *rig) {
	c := r.pair(4 * mib)
	mixed := newPattern(r.rand)
	clear(mixed[period/4 : period*3/4])
	copy(mixed[period:], mixed[:period])
	for _, p := range []pattern{uniform(0), uniform(0xff), uniform('\n'), mixed} {
		c.source.rewrite(p)
		c.copy(list(segment{0, 0, 4 * mib}))
		c.copy(r.scatter(c.source.all(), c.reader.all(), 1, 32*kib, 1))
	}
	c.source.rewrite(newPattern(r.rand))
	const n = 8 * kib
	c.copy(list(segment{n, 0, n}, segment{n, n, n}, segment{n + 1, 4 * n, n}, segment{n, 6 * n, n / 2}, segment{0, 8 * n, 3 * n}))
}

func checkStrided(r *rig) {
	// Layers, K and V, and tokens, between caches that order them differently. No size is a power
	// of two, so slices begin in the middle of a segment and of every loop.
	const layers, tokens, blocks, piece = 5, 7, 48, 3000
	const block = tokens * 2 * piece
	c := r.pair(layers * 2 * blocks * block)
	shape := plan.Shape{
		{Count: layers, Src: 2 * blocks * block, Dst: 2 * block},
		{Count: 2, Src: blocks * block, Dst: block},
		{Count: tokens, Src: piece, Dst: 2 * piece},
	}
	p := plan.Plan{Shapes: []plan.Shape{shape[:2], shape}}
	for src, dst := range r.rand.Perm(blocks) {
		p.Add(plan.Run{Src: src * block, Dst: dst * layers * 2 * block, Len: piece, Shape: min(src%8, 1)})
	}
	c.copy(p)
}

func checkGuardBytes(r *rig) {
	c := r.pair(4 * mib)
	for _, longest := range []int{64, 4 * kib, 256 * kib} {
		for _, gap := range []int{1, 7, 4 * kib} {
			dst := span{gap, min(gap+500*(longest+gap), 4*mib)}
			c.copy(r.scatter(c.source.all(), dst, 1, longest, gap))
			r.must(c.reader.verify())
		}
	}

	// Neighbours on one side only must not be merged.
	var pieces []segment
	for i := range 64 {
		pieces = append(pieces, segment{i * 4 * kib, i * 8 * kib, 4 * kib})
	}
	for i := range 64 {
		pieces = append(pieces, segment{i * 8 * kib, mib + i*4*kib, 4 * kib})
	}
	c.copy(list(pieces...))
}

func checkSourceUnchanged(r *rig) {
	c := r.pair(8 * mib)
	c.copy(list(segment{0, 0, 8 * mib}))
	r.must(c.source.verify())
	c.copy(r.scatter(c.source.all(), c.reader.all(), 1, 64*kib, 0))
	c.hangUp()
	r.expectUnchanged(c.source, watchTime/3, "the hangup")
}

func checkFreshBytes(r *rig) {
	c := r.pair(2 * mib)
	p := r.blocks(c.source.all(), c.reader.all())
	for range 3 {
		c.source.rewrite(newPattern(r.rand))
		c.copy(p)
	}
	for range 3 {
		c.source.rewrite(newPattern(r.rand))
		c.copy(list(segment{0, 0, 100}))
		c.copy(list(segment{100, 100, 100})) // which a backend may have read ahead
		c.source.rewrite(newPattern(r.rand))
		c.copy(list(segment{200, 200, 100}))
	}
}

func checkRegions(r *rig) {
	c := r.pair(mib)
	size := min(c.source.plugin.ProbeBytes, mib)
	if size == 0 {
		r.skipf("it does not declare AnyRegion, so a host cannot test its paths without risking a pull")
	}
	fromProbeRegion := func(into int) {
		p := list(segment{0, 0, size})
		p.SrcRegion, p.DstRegion = 1, into
		d := c.start(p)
		if d.wait(); d.err != nil {
			r.failf("%s, from region 1 into region %d, failed: %s", d, into, safelog.Text(d.err.Message))
		}
	}
	fromProbeRegion(1)
	r.expectUnchanged(c.reader, 0, "a read into region 1")

	for range 8 { // on every stream that it has, each region follows the other
		fromProbeRegion(0)
		got := c.reader.bytes(span{0, size})
		if i := uniform(0).differs(got, 0); i >= 0 {
			r.failf("a read from region 1, which holds zeros, brought %#02x as byte %d", got[i], i)
		}
		blank.fill(got, 0)
		readAtOnce(route{c, c.reader.all()})
	}
}
