package layout

import (
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
)

// maxBytes is more than any machine's memory, and keeps offsets far from overflowing.
const maxBytes = 1 << 50

const (
	layerAxis = iota
	kvAxis
	blockAxis
	tokenAxis
	headAxis
)

// Axes are the names of a cache's axes, in the default order.
var Axes = []string{"layer", "kv", "block", "token", "head"}

var dtypeSizes = map[string]int{
	"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1, "uint8": 1,
}

var dtypeSpellings = map[string]string{
	"float": "float32", "fp32": "float32", "f32": "float32",
	"half": "float16", "fp16": "float16", "f16": "float16",
	"bf16": "bfloat16",
	"fp8":  "fp8_e4m3", "float8_e4m3fn": "fp8_e4m3", "float8_e4m3": "fp8_e4m3", "fp8_e4m3fn": "fp8_e4m3",
	"float8_e5m2": "fp8_e5m2",
	"i8":          "int8", "u8": "uint8",
}

// A Range is the layers or heads from First up to, and not including, End. They are numbered across
// the whole model.
type Range struct{ First, End int }

// Len returns how many the range has.
func (r Range) Len() int { return max(r.End-r.First, 0) }

func (r Range) intersect(other Range) Range {
	return Range{max(r.First, other.First), min(r.End, other.End)}
}

// A GroupSpec describes one group as a config or a peer gives it. Its fields are those of
// host.Group, which documents them.
type GroupSpec struct {
	Name       string
	DType      string
	Layers     int
	LayerRange []int
	KVHeads    int
	Vectors    int
	HeadSize   int
	Blocks     int
	BlockSize  int
	Order      []string
	Format     string
	TakeTurns  bool
}

// A Group is one dense tensor of a cache: a valid GroupSpec in its standard spelling.
type Group struct {
	GroupSpec
	Index         int // in Geometry.Groups
	Offset, Bytes int // in the arena

	layers, heads Range  // those that this rank holds
	stride        [5]int // by axis, in bytes
	vector        int    // the bytes of one head's vector
}

// newGroup lays out a group at offset 0. The rank's problems are the caller's to report.
func newGroup(s GroupSpec, rank Rank) (*Group, problems) {
	g := &Group{GroupSpec: s, layers: Range{End: s.Layers}}
	g.DType = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s.DType)), "torch.")
	if standard, ok := dtypeSpellings[g.DType]; ok {
		g.DType = standard
	}
	g.Order = nil
	for _, axis := range s.Order {
		g.Order = append(g.Order, strings.ToLower(strings.TrimSpace(axis)))
	}
	if len(s.LayerRange) == 2 {
		g.layers = Range{s.LayerRange[0], s.LayerRange[1]}
	}
	g.LayerRange = []int{g.layers.First, g.layers.End}
	if found := g.problems(s); found != nil || !rank.Valid() {
		return nil, found
	}

	g.heads = rank.heads(g.KVHeads)
	size := [5]int{g.layers.Len(), g.Vectors, g.Blocks, g.BlockSize, g.heads.Len()}
	g.vector = g.HeadSize * dtypeSizes[g.DType]
	g.Bytes = g.vector
	for _, name := range slices.Backward(g.Order) {
		axis := slices.Index(Axes, name)
		if size[axis] > maxBytes/max(g.Bytes, 1) {
			return nil, problems{{"blocks", "makes a cache of more than 1 PiB"}}
		}
		g.stride[axis] = g.Bytes
		g.Bytes *= size[axis]
	}
	return g, nil
}

var groupName = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,64}$`)

func (g *Group) problems(given GroupSpec) (p problems) {
	if !groupName.MatchString(g.Name) {
		p.add("name", "is %.80q, and must be 1 to 64 letters, digits, dots, dashes or underscores", g.Name)
	}
	if _, ok := dtypeSizes[g.DType]; !ok {
		p.add("dtype", "is %q, and must be one of %s", given.DType, strings.Join(slices.Sorted(maps.Keys(dtypeSizes)), ", "))
	}
	if p.count("layers", g.Layers, math.MaxInt32) && given.LayerRange != nil {
		if r := g.layers; len(given.LayerRange) != 2 || r.First < 0 || r.First > r.End || r.End > g.Layers {
			p.add("layer_range", "is %v, and must be this stage's first layer and one past its last, from 0 to %d", given.LayerRange, g.Layers)
		}
	}
	p.count("kv_heads", g.KVHeads, math.MaxInt32)
	p.count("vectors", g.Vectors, 2)
	p.count("head_size", g.HeadSize, math.MaxInt32)
	p.count("blocks", g.Blocks, math.MaxInt32)
	p.count("block_size", g.BlockSize, math.MaxInt32)
	if !slices.Equal(slices.Sorted(slices.Values(g.Order)), slices.Sorted(slices.Values(Axes))) {
		p.add("order", "is %q, and must name each of %s once", given.Order, strings.Join(Axes, ", "))
	}
	return p
}
