// Package layout knows where a token's keys and values lie in an arena, which ranks read from
// which, and how to get the bytes from one layout into another. All of it is pure computation.
package layout

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
)

// MaxTP is the largest tensor-parallel size.
const MaxTP = 1024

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

// A Spec describes one rank's cache as a config or a peer gives it. Its fields are those of
// host.Cache, which documents them.
type Spec struct {
	Model     string
	DType     string
	Layers    int
	KVHeads   int
	HeadSize  int
	Blocks    int
	BlockSize int
	MLA       bool
	Format    string
	Order     []string
	TPSize    int
	TPRank    int
}

// A Geometry is a valid Spec in its standard spelling.
type Geometry struct {
	Spec
	size, stride [5]int // by axis; strides are in bytes
	vector       int    // the bytes of one head's vector
	bytes        int
}

// A Problem is what is wrong with one field of a Spec.
type Problem struct{ Key, Message string }

// New checks s and works out its layout. It returns either a geometry or all of the problems.
func New(s Spec) (*Geometry, []Problem) {
	g := &Geometry{Spec: s}
	g.DType = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(s.DType)), "torch.")
	if standard, ok := dtypeSpellings[g.DType]; ok {
		g.DType = standard
	}
	g.Order = nil
	for _, axis := range s.Order {
		g.Order = append(g.Order, strings.ToLower(strings.TrimSpace(axis)))
	}
	if problems := g.problems(s); problems != nil {
		return nil, problems
	}

	g.size = [5]int{g.Layers, 2, g.Blocks, g.BlockSize, max(g.KVHeads/g.TPSize, 1)}
	if g.MLA {
		g.size[kvAxis] = 1
	}
	g.vector = g.HeadSize * dtypeSizes[g.DType]
	g.bytes = g.vector
	for _, name := range slices.Backward(g.Order) {
		axis := slices.Index(Axes, name)
		if g.size[axis] > maxBytes/g.bytes {
			return nil, []Problem{{"blocks", "makes a cache of more than 1 PiB"}}
		}
		g.stride[axis] = g.bytes
		g.bytes *= g.size[axis]
	}
	return g, nil
}

func (g *Geometry) problems(given Spec) (all []Problem) {
	add := func(key, format string, args ...any) { all = append(all, Problem{key, fmt.Sprintf(format, args...)}) }
	count := func(key string, n, most int) bool {
		switch {
		case n == 0:
			add(key, "is required, and must be at least 1")
		case n < 0 || n > most:
			add(key, "is %d, and must be from 1 to %d", n, most)
		}
		return n > 0 && n <= most
	}

	if g.Model == "" {
		add("model", "is required")
	}
	if _, ok := dtypeSizes[g.DType]; !ok {
		add("dtype", "is %q, and must be one of %s", given.DType, strings.Join(slices.Sorted(maps.Keys(dtypeSizes)), ", "))
	}
	count("layers", g.Layers, math.MaxInt32)
	heads := count("kv_heads", g.KVHeads, math.MaxInt32)
	count("head_size", g.HeadSize, math.MaxInt32)
	count("blocks", g.Blocks, math.MaxInt32)
	count("block_size", g.BlockSize, math.MaxInt32)
	if heads && g.MLA && g.KVHeads != 1 {
		add("kv_heads", "is %d, and must be 1 with mla", g.KVHeads)
	}
	if !slices.Equal(slices.Sorted(slices.Values(g.Order)), slices.Sorted(slices.Values(Axes))) {
		add("order", "is %q, and must name each of %s once", given.Order, strings.Join(Axes, ", "))
	}
	if count("tp_size", g.TPSize, MaxTP) {
		if heads && !Shardable(g.KVHeads, g.TPSize) {
			add("tp_size", "is %d, and must divide kv_heads (%d) or be a multiple of it", g.TPSize, g.KVHeads)
		}
		if g.TPRank < 0 || g.TPRank >= g.TPSize {
			add("tp_rank", "is %d, and must be from 0 to %d", g.TPRank, g.TPSize-1)
		}
	}
	return all
}

// Bytes returns the size of the cache.
func (g *Geometry) Bytes() int { return g.bytes }

type field struct {
	name         string
	ours, theirs any
}

func differences(fields ...field) error {
	var all []string
	for _, f := range fields {
		if f.ours != f.theirs {
			all = append(all, fmt.Sprintf("%s is %#v here and %#v there", f.name, f.ours, f.theirs))
		}
	}
	if all == nil {
		return nil
	}
	return fmt.Errorf("%s", strings.Join(all, "; "))
}

// Compatible returns nil if the two caches hold the same kind of vectors, in whatever layout.
// Its error names each field that differs, with both values.
func (g *Geometry) Compatible(theirs Spec) error {
	return differences(
		field{"model", g.Model, theirs.Model},
		field{"dtype", g.DType, theirs.DType},
		field{"layers", g.Layers, theirs.Layers},
		field{"kv_heads", g.KVHeads, theirs.KVHeads},
		field{"head_size", g.HeadSize, theirs.HeadSize},
		field{"mla", g.MLA, theirs.MLA},
		field{"format", g.Format, theirs.Format},
	)
}
