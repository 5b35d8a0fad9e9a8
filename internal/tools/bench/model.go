package bench

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/models"
)

// hybrid has full attention in every fourth layer. Each of the others keeps a gated delta net's
// recurrent state, and the last three inputs of its convolution, whose three parts are split across
// ranks one by one.
var hybrid = models.Model{
	Name: "qwen3.5-27b", ID: "Qwen/Qwen3.5-27B", DType: "bfloat16",
	Groups: []models.Group{
		{Name: "full", Layers: 16, KVHeads: 4, Vectors: 2, HeadSize: 256},
		{Name: "conv_q", Layers: 48, KVHeads: 16, Vectors: 1, HeadSize: 3 * 128, State: true},
		{Name: "conv_k", Layers: 48, KVHeads: 16, Vectors: 1, HeadSize: 3 * 128, State: true},
		{Name: "conv_v", Layers: 48, KVHeads: 48, Vectors: 1, HeadSize: 3 * 128, State: true},
		{Name: "recurrent", DType: "float32", Layers: 48, KVHeads: 48, Vectors: 1, HeadSize: 128 * 128, State: true},
	},
}

// ModelNames lists the models that can be moved.
func ModelNames() []string { return append(models.Names(), hybrid.Name) }

// LookupModel returns the model with that name or ID, in any letter case.
func LookupModel(name string) (models.Model, error) {
	if strings.EqualFold(name, hybrid.Name) || strings.EqualFold(name, hybrid.ID) {
		return hybrid, nil
	}
	m, err := models.Lookup(name)
	if err != nil {
		return m, fmt.Errorf("unknown model %q: the presets are %s", name, strings.Join(ModelNames(), ", "))
	}
	return m, nil
}

// groups returns a model's groups: first the one that has the tokens, and then any states.
func groups(m models.Model) []models.Group {
	if m.Groups != nil {
		return m.Groups
	}
	g := models.Group{Layers: m.Layers, KVHeads: m.KVHeads, Vectors: 2, HeadSize: m.HeadSize}
	if m.MLA {
		g.Vectors = 1
	}
	return []models.Group{g}
}

// cache returns the cache of a side's rank 0, with room for so many tokens and requests' states.
func (o Options) cache(side Side, tokens, states int) host.Cache {
	m := o.Model
	c := host.Cache{Model: m.ID, TPSize: side.TP}
	var order []string
	for _, axis := range side.Order {
		order = append(order, strings.ToLower(strings.TrimSpace(axis)))
	}
	if m.Groups == nil {
		c.DType, c.Layers, c.KVHeads, c.HeadSize, c.MLA = m.DType, m.Layers, max(m.KVHeads/o.TP, 1), m.HeadSize, m.MLA
		c.Blocks, c.BlockSize, c.Order = tokens/side.BlockSize, side.BlockSize, order
	}
	for _, g := range m.Groups {
		blocks, size := tokens/side.BlockSize, side.BlockSize
		if g.State {
			blocks, size = states, 1
		}
		c.Groups = append(c.Groups, host.Group{
			Name: g.Name, DType: cmp.Or(g.DType, m.DType), Layers: g.Layers, KVHeads: max(g.KVHeads/o.TP, 1),
			Vectors: g.Vectors, HeadSize: g.HeadSize, Blocks: blocks, BlockSize: size, Order: order,
		})
	}
	return c
}
