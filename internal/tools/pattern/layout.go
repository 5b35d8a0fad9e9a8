package pattern

import (
	"cmp"
	"fmt"
	"slices"
)

// Cache has the fields of host.Cache, so that one converts to the other, and the same defaults.
// DType and Order must be in their standard spelling.
type Cache struct {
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

// A Layout knows where one rank's cache keeps each vector. Its methods may run side by side.
type Layout struct {
	layers, kvs, blockSize, heads, firstHead int
	poison                                   series

	// The rest is in bytes.
	layerStride, kvStride, blockStride, tokenStride, headStride int
	vector, size                                                int
}

var valueBytes = map[string]int{
	"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "int8": 1, "uint8": 1,
}

// New returns the layout of c.
func New(c Cache) (*Layout, error) {
	l := &Layout{layers: c.Layers, kvs: 2, blockSize: cmp.Or(c.BlockSize, 16), vector: c.HeadSize * valueBytes[c.DType]}
	l.poison = poison
	if c.MLA {
		l.kvs = 1
	}
	tp := cmp.Or(c.TPSize, 1)
	switch {
	case min(l.layers, c.KVHeads, c.Blocks, l.blockSize, l.vector, tp) < 1:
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

// Size returns the bytes of the whole cache.
func (l *Layout) Size() int { return l.size }

// Bytes returns how many bytes r's tokens take on this rank.
func (l *Layout) Bytes(r Request) int {
	return max(r.Tokens-r.SkipTokens, 0) * l.layers * l.kvs * l.heads * l.vector
}

// BlocksFor returns how many blocks hold that many tokens.
func (l *Layout) BlocksFor(tokens int) int { return (tokens + l.blockSize - 1) / l.blockSize }

// Whole returns a request that covers every slot of the blocks.
func (l *Layout) Whole(blocks []int) Request {
	return Request{Blocks: blocks, Tokens: len(blocks) * l.blockSize}
}

func (l *Layout) tokenOffset(r Request, token int) int {
	return r.Blocks[token/l.blockSize]*l.blockStride + token%l.blockSize*l.tokenStride
}
