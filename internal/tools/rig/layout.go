package rig

import (
	"fmt"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// Layout returns the pattern's layout of a cache without groups.
func Layout(c host.Cache) (*pattern.Layout, error) { return pattern.New(groups(c)[0]) }

// Layouts returns the pattern's layout of each group of a cache, at the place that the status of its
// host gives. Before there is a host placed is nil, and the layouts are good only for their sizes.
func Layouts(c host.Cache, placed []host.GroupStatus) (all []*pattern.Layout, _ error) {
	for i, g := range groups(c) {
		if placed != nil {
			g.Offset = placed[i].Offset
		}
		l, err := pattern.New(g)
		if err != nil {
			return nil, err
		}
		if placed != nil && (placed[i].Name != l.Group() || placed[i].Bytes != l.Size()) {
			return nil, fmt.Errorf("the status has %+v for the group %s of %d bytes", placed[i], l.Group(), l.Size())
		}
		all = append(all, l)
	}
	return all, nil
}

func groups(c host.Cache) (all []pattern.Cache) {
	if len(c.Groups) == 0 {
		return []pattern.Cache{{
			DType: c.DType, Layers: c.Layers, KVHeads: c.KVHeads, HeadSize: c.HeadSize, Blocks: c.Blocks,
			BlockSize: c.BlockSize, MLA: c.MLA, Order: c.Order, TPSize: c.TPSize, TPRank: c.TPRank,
		}}
	}
	for _, g := range c.Groups {
		all = append(all, pattern.Cache{
			DType: g.DType, Layers: g.Layers, KVHeads: g.KVHeads, HeadSize: g.HeadSize, Blocks: g.Blocks,
			BlockSize: g.BlockSize, MLA: g.Vectors == 1, Order: g.Order, TPSize: c.TPSize, TPRank: c.TPRank,
			Group: g.Name, LayerRange: g.LayerRange,
		})
	}
	return all
}
