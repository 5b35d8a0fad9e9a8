package models

import (
	"cmp"

	"github.com/kvhaul/kvhaul/host"
)

// tokensPerRequest is the length of request for which Cache leaves room. Shorter requests run out
// of states or windows before they run out of the other blocks.
const tokensPerRequest = 512

// Cache returns c with the model's shape. The DType, Blocks and BlockSize of c, which must be set,
// are for layers that keep every token. A window or a state gets what as many requests need.
func (m Model) Cache(c host.Cache) host.Cache {
	c.Layers, c.KVHeads, c.HeadSize, c.MLA = m.Layers, m.KVHeads, m.HeadSize, m.MLA
	if m.Groups == nil {
		return c
	}
	requests := max(c.Blocks*c.BlockSize/tokensPerRequest, 1)
	for _, g := range m.Groups {
		sized := host.Group{
			Name: g.Name, Layers: g.Layers, KVHeads: g.KVHeads, Vectors: g.Vectors, HeadSize: g.HeadSize,
			DType: c.DType, Blocks: c.Blocks, BlockSize: c.BlockSize,
		}
		switch {
		case g.State: // which an engine does not quantize with its tokens
			sized.DType, sized.Blocks, sized.BlockSize = cmp.Or(g.DType, m.DType, c.DType), requests, 1
		case g.Window > 0: // which may start within a block
			sized.Blocks = min(c.Blocks, requests*((g.Window-1)/c.BlockSize+2))
		}
		c.Groups = append(c.Groups, sized)
	}
	c.DType, c.Blocks, c.BlockSize = "", 0, 0
	return c
}
