package chaos

import (
	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

const (
	// A token takes 10 KiB of full attention. A fault's victim must be large enough to be caught in
	// mid-read, and a cache large enough that freed blocks stay unused for a while, which exposes late writes.
	victimTokens = 3072
	cacheTokens  = 7 * victimTokens / 2
	// The window and the state take the same for any request, and have room for cacheRequests.
	windowTokens  = 96
	cacheRequests = 48
)

// A hybrid cache's groups. The first is a plain cache's only one, so any two engines can exchange it.
const (
	full   = "kv"
	window = "window"
	state  = "state"
	index  = "index"
)

var (
	allGroups = []string{full, window, state, index}

	byLayer = []string{"layer", "kv", "block", "head", "token"}
	byBlock = []string{"block", "layer", "kv", "head", "token"}
)

// A shape is how an engine lays out its cache.
type shape struct {
	name             string
	ranks, blockSize int
	order            []string
	// cuts makes it a hybrid of two stages, and gives each group's first layer in the second.
	cuts map[string]int
}

// shapes returns the producers' and the consumers'. To have ranks and stages at once on both sides
// would take too many hosts, so the seed decides which side has them.
func shapes(seed uint64) (producers, consumers []shape) {
	sides := [2][]shape{{
		{"hybrid", 2, 16, byLayer, map[string]int{full: 3, window: 2, state: 1, index: 1}},
		{"plain", 1, 64, byBlock, nil},
	}, {
		{"hybrid", 1, 24, byBlock, map[string]int{full: 2, window: 1, state: 0, index: 2}},
		{"plain", 2, 32, byLayer, nil},
	}}
	return sides[seed%2], sides[1-seed%2]
}

// caches returns one for each rank of each stage.
func (s shape) caches() (all []host.Cache) {
	for rank := range s.ranks {
		c := host.Cache{Model: "chaos", TPSize: s.ranks, TPRank: rank}
		if s.cuts == nil {
			g := s.groups(0)[0]
			c.DType, c.Layers, c.KVHeads, c.HeadSize = g.DType, g.Layers, g.KVHeads, g.HeadSize
			c.Blocks, c.BlockSize, c.Order = g.Blocks, g.BlockSize, g.Order
			all = append(all, c)
			continue
		}
		for stage := range 2 {
			c.PPSize, c.PPRank, c.Groups = 2, stage, s.groups(stage)
			all = append(all, c)
		}
	}
	return all
}

func (s shape) groups(stage int) []host.Group {
	blocks, half := cacheTokens/s.blockSize, s.blockSize/2
	groups := []host.Group{
		{Name: full, DType: "bfloat16", Layers: 5, KVHeads: 4, HeadSize: 128, Blocks: blocks, BlockSize: s.blockSize, Order: s.order},
		{Name: window, DType: "bfloat16", Layers: 2, KVHeads: 4, HeadSize: 64, Blocks: cacheRequests * (windowTokens/half + 1), BlockSize: half},
		{Name: state, DType: "float32", Layers: 3, KVHeads: 4, Vectors: 1, HeadSize: 4096, Blocks: cacheRequests, BlockSize: 1, Order: s.order},
		{Name: index, DType: "uint8", Layers: 2, KVHeads: 1, Vectors: 1, HeadSize: 132, Blocks: blocks, BlockSize: s.blockSize},
	}
	for i, g := range groups {
		groups[i].LayerRange = []int{0, s.cuts[g.Name], g.Layers}[stage : stage+2]
	}
	return groups
}

// inGroup returns the tokens that a group has of a prompt.
func inGroup(group string, prompt pattern.Request) pattern.Request {
	switch group {
	case window:
		prompt.SkipTokens = max(prompt.Tokens-windowTokens, 0)
	case state:
		prompt.SkipTokens, prompt.Tokens = 0, 1
	}
	return prompt
}
