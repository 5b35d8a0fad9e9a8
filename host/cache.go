package host

import (
	"cmp"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

const defaultBlockSize = 16

// Cache describes one rank's KV cache. It is one dense tensor at the start of the arena, whose element
// is one head's vector; or, with Groups, several.
//
// Two hosts can exchange tokens if they agree on Model, DType, Layers, KVHeads, HeadSize, MLA and
// Format. The other fields may differ freely. Model is required, and so are DType, Layers, KVHeads,
// HeadSize and Blocks unless there are Groups.
type Cache struct {
	Model string `yaml:"model"`
	// DType is float32, float16, bfloat16, fp8_e4m3, fp8_e5m2, int8 or uint8, in any usual spelling.
	DType string `yaml:"dtype"`
	// Layers and KVHeads are the whole model's, not this rank's.
	Layers   int `yaml:"layers"`
	KVHeads  int `yaml:"kv_heads"`
	HeadSize int `yaml:"head_size"`
	Blocks   int `yaml:"blocks"`
	// BlockSize is in tokens. The default is 16.
	BlockSize int `yaml:"block_size"`
	// MLA means one latent vector in place of K and V. KVHeads is then 1.
	MLA bool `yaml:"mla"`
	// Format is anything else that both sides must agree on.
	Format string `yaml:"format"`
	// Order lists the axes, outermost first. The default is layer, kv, block, token, head.
	Order []string `yaml:"order"`
	// TPSize divides KVHeads, and each rank holds the next run of heads; or it is a multiple of
	// KVHeads, and neighbouring ranks hold the same head. The default is 1.
	TPSize int `yaml:"tp_size"`
	TPRank int `yaml:"tp_rank"`
	// PPSize is the number of pipeline stages, by default 1. With more than one the cache must list Groups, since
	// only a group can say which layers a stage has.
	PPSize int `yaml:"pp_size"`
	PPRank int `yaml:"pp_rank"`
	// Groups takes the place of DType, Layers, KVHeads, HeadSize, Blocks, BlockSize, MLA and Order,
	// which stand for one group named kv. [Status] says where each group lies in the arena.
	Groups []Group `yaml:"groups,omitempty"`
}

// A Group is one dense tensor of a cache whose layers differ, with blocks of its own. Its fields are
// those of [Cache], and have the same defaults.
//
// Peers match groups by Name, and must agree on DType, Layers, KVHeads, Vectors, HeadSize and Format.
// A group that only one side has matters only to a pull that asks for it.
type Group struct {
	// Name has up to 64 letters, digits, dots, dashes and underscores.
	Name  string `yaml:"name"`
	DType string `yaml:"dtype"`
	// Layers counts the whole model's layers in this group.
	Layers int `yaml:"layers"`
	// LayerRange says which of those layers this stage has: the first, and one past the last. The two are equal if
	// it has none. Nil stands for all of them.
	LayerRange []int `yaml:"layer_range,omitempty"`
	KVHeads    int   `yaml:"kv_heads"`
	// Vectors is the number of vectors that each head has for a token: 2 for K and V, which is the default, or 1.
	Vectors   int      `yaml:"vectors" zero:"refused"`
	HeadSize  int      `yaml:"head_size"`
	Blocks    int      `yaml:"blocks"`
	BlockSize int      `yaml:"block_size" zero:"refused"`
	Order     []string `yaml:"order"`
	Format    string   `yaml:"format"`
	// TakeTurns is for ranks that hold copies of the same heads. Exactly one of them then has the group in
	// each offer, and every consumer reads it from that one. Without it, all of them must offer the group.
	TakeTurns bool `yaml:"take_turns,omitempty"`
}

// Bytes returns the size of the arena that holds the cache, or 0 if the cache is not valid.
func (c Cache) Bytes() int {
	if g, _ := c.withDefaults().geometry(); g != nil {
		return g.Bytes()
	}
	return 0
}

func (c Cache) withDefaults() Cache {
	c.TPSize, c.PPSize = cmp.Or(c.TPSize, 1), cmp.Or(c.PPSize, 1)
	c.BlockSize, c.Order = cmp.Or(c.BlockSize, defaultBlockSize), orderOrDefault(c.Order)
	c.Groups = slices.Clone(c.Groups)
	for i := range c.Groups {
		g := &c.Groups[i]
		g.Vectors, g.BlockSize, g.Order = cmp.Or(g.Vectors, 2), cmp.Or(g.BlockSize, defaultBlockSize), orderOrDefault(g.Order)
		if g.LayerRange != nil && len(g.LayerRange) == 0 {
			g.LayerRange = []int{0, 0}
		}
	}
	return c
}

func orderOrDefault(order []string) []string {
	if len(order) == 0 {
		return slices.Clone(layout.Axes)
	}
	return order
}

// geometry lays out a cache that has its defaults, or returns all that is wrong with it.
func (c Cache) geometry() (*layout.Geometry, problems) {
	var p problems
	groups := c.Groups
	if len(groups) > 0 {
		c.checkBesideGroups(&p)
	} else {
		groups = []Group{c.onlyGroup(&p)}
	}
	spec := layout.Spec{Model: c.Model, Format: c.Format, TPSize: c.TPSize, TPRank: c.TPRank, PPSize: c.PPSize, PPRank: c.PPRank}
	for _, g := range groups {
		spec.Groups = append(spec.Groups, layout.GroupSpec(g))
	}
	g, bad := layout.New(spec)
	for _, b := range bad {
		if len(c.Groups) == 0 {
			b.Key = strings.TrimPrefix(b.Key, "groups[0].")
		}
		p.add("cache."+b.Key, "%s", b.Message)
	}
	if p != nil {
		return nil, p
	}
	return g, nil
}

// onlyGroup returns the group that a cache without Groups stands for.
func (c Cache) onlyGroup(p *problems) Group {
	g := Group{
		Name: layout.DefaultGroup, DType: c.DType, Layers: c.Layers, KVHeads: c.KVHeads, Vectors: 2,
		HeadSize: c.HeadSize, Blocks: c.Blocks, BlockSize: c.BlockSize, Order: c.Order,
	}
	if c.MLA {
		if g.Vectors = 1; c.KVHeads > 1 {
			p.add("cache.kv_heads", "is %d, and must be 1 with mla", c.KVHeads)
		}
	}
	if c.PPSize > 1 {
		p.add("cache.pp_size", "is %d, which needs groups, each with this stage's layer_range", c.PPSize)
	}
	return g
}

func (c Cache) checkBesideGroups(p *problems) {
	for _, k := range []struct {
		key string
		set bool
	}{
		{"dtype", c.DType != ""}, {"layers", c.Layers != 0}, {"kv_heads", c.KVHeads != 0}, {"head_size", c.HeadSize != 0},
		{"blocks", c.Blocks != 0}, {"block_size", c.BlockSize != defaultBlockSize}, {"order", !slices.Equal(c.Order, layout.Axes)},
	} {
		if k.set {
			p.add("cache."+k.key, "cannot stand beside groups: give it in each group")
		}
	}
	if c.MLA {
		p.add("cache.mla", "cannot stand beside groups: give the group vectors: 1")
	}
}
