package pattern

import (
	"cmp"
	"fmt"
	"slices"
)

// Cache is one group of a host's cache. It has the shape of a host.Cache without groups, and the
// same defaults. DType and Order must be in their standard spelling.
type Cache struct {
	DType     string
	Layers    int
	KVHeads   int
	HeadSize  int
	Blocks    int
	BlockSize int
	MLA       bool
	Order     []string
	TPSize    int
	TPRank    int

	// Group is its name, by default kv, and Offset is where it starts in the arena.
	Group  string
	Offset int
	// LayerRange is this stage's first layer and one past its last. Nil stands for all.
	LayerRange []int
}

// A Layout knows where one rank keeps each vector of a group. Its methods may run side by side.
type Layout struct {
	group                                string
	salt                                 uint64 // makes the contents differ from every other group's
	layers, firstLayer, heads, firstHead int
	kvs, blocks, blockSize               int
	poison                               series

	// The rest is in bytes.
	layerStride, kvStride, blockStride, tokenStride, headStride int
	offset, vector, size                                        int
}

var valueBytes = map[string]int{
	"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1, "uint8": 1,
}

// New returns the layout of c.
func New(c Cache) (*Layout, error) {
	l := &Layout{
		group: cmp.Or(c.Group, "kv"), layers: c.Layers, kvs: 2, blocks: c.Blocks, blockSize: cmp.Or(c.BlockSize, 16),
		poison: poison, offset: c.Offset, vector: c.HeadSize * valueBytes[c.DType],
	}
	for _, letter := range l.group {
		l.salt = mix(l.salt + uint64(letter))
	}
	if r := c.LayerRange; r != nil {
		if len(r) != 2 || r[0] < 0 || r[0] > r[1] || r[1] > c.Layers {
			return nil, fmt.Errorf("%v is no range of %d layers", r, c.Layers)
		}
		l.firstLayer, l.layers = r[0], r[1]-r[0]
	}
	if c.MLA {
		l.kvs = 1
	}
	tp := cmp.Or(c.TPSize, 1)
	switch {
	case min(c.Layers, c.KVHeads, c.Blocks, l.blockSize, l.vector, tp) < 1:
		return nil, fmt.Errorf("the cache %+v has an unknown dtype or a size below 1", c)
	case c.TPRank < 0 || c.TPRank >= tp:
		return nil, fmt.Errorf("there is no rank %d among %d", c.TPRank, tp)
	case c.KVHeads%tp == 0:
		l.heads = c.KVHeads / tp
		l.firstHead = c.TPRank * l.heads
	case tp%c.KVHeads == 0:
		l.heads = 1
		l.firstHead = c.TPRank / (tp / c.KVHeads)
	default:
		return nil, fmt.Errorf("%d heads cannot be spread over %d ranks", c.KVHeads, tp)
	}

	type axis struct {
		size   int
		stride *int
	}
	axes := map[string]axis{
		"layer": {l.layers, &l.layerStride},
		"kv":    {l.kvs, &l.kvStride},
		"block": {c.Blocks, &l.blockStride},
		"token": {l.blockSize, &l.tokenStride},
		"head":  {l.heads, &l.headStride},
	}
	order := c.Order
	if len(order) == 0 {
		order = []string{"layer", "kv", "block", "token", "head"}
	}
	l.size = l.vector
	for _, name := range slices.Backward(order) {
		a, ok := axes[name]
		if !ok || len(order) != 5 {
			return nil, fmt.Errorf("the order %q does not name each axis once", order)
		}
		delete(axes, name)
		*a.stride = l.size
		l.size *= a.size
	}
	return l, nil
}

// Group returns the group's name.
func (l *Layout) Group() string { return l.group }

// Size returns the bytes of the whole group.
func (l *Layout) Size() int { return l.size }

// Blocks returns how many blocks the group has.
func (l *Layout) Blocks() int { return l.blocks }

// BlockSize returns the tokens in a block.
func (l *Layout) BlockSize() int { return l.blockSize }

// Overlaps reports whether two layouts of one group have a layer and a head in common.
func (l *Layout) Overlaps(o *Layout) bool {
	return max(l.firstLayer, o.firstLayer) < min(l.firstLayer+l.layers, o.firstLayer+o.layers) &&
		max(l.firstHead, o.firstHead) < min(l.firstHead+l.heads, o.firstHead+o.heads)
}

// Bytes returns how many bytes r's tokens take on this rank.
func (l *Layout) Bytes(r Request) int {
	return max(r.Tokens-r.SkipTokens, 0) * l.layers * l.kvs * l.heads * l.vector
}

// BlocksFor returns how many blocks hold that many tokens.
func (l *Layout) BlocksFor(tokens int) int { return (tokens + l.blockSize - 1) / l.blockSize }

// Whole returns a request that covers every token of the blocks.
func (l *Layout) Whole(blocks []int) Request {
	return Request{Blocks: blocks, Tokens: len(blocks) * l.blockSize}
}

func (l *Layout) tokenOffset(r Request, token int) int {
	return l.offset + r.Blocks[token/l.blockSize]*l.blockStride + token%l.blockSize*l.tokenStride
}
