package core

// This file says how a cache and a request's tables are written on the side channel.

import (
	"cmp"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

func cacheProto(g *layout.Geometry) *peerpb.Cache {
	c := &peerpb.Cache{
		Model: g.Model, Format: g.Format,
		TpSize: int64(g.Rank.Size), TpRank: int64(g.Rank.Index), PpSize: int64(g.Stage.Size), PpRank: int64(g.Stage.Index),
	}
	for _, s := range g.Groups {
		c.Groups = append(c.Groups, &peerpb.Group{
			Name: s.Name, Dtype: s.DType, Format: s.Format, Order: s.Order,
			Layers: int64(s.Layers), FirstLayer: int64(s.LayerRange[0]), EndLayer: int64(s.LayerRange[1]),
			KvHeads: int64(s.KVHeads), Vectors: int64(s.Vectors), HeadSize: int64(s.HeadSize),
			Blocks: int64(s.Blocks), BlockSize: int64(s.BlockSize), TakeTurns: s.TakeTurns,
		})
	}
	return c
}

// RanksOf returns a peer's place in its engine. That can be read even if the rest of its cache cannot.
func RanksOf(c *peerpb.Cache) (rank, stage layout.Rank, ok bool) {
	rank = layout.Rank{Index: int(c.GetTpRank()), Size: int(c.GetTpSize())}
	stage = layout.Rank{Index: int(c.GetPpRank()), Size: cmp.Or(int(c.GetPpSize()), 1)}
	return rank, stage, rank.Valid() && stage.Valid() && rank.Size*stage.Size <= layout.MaxRanks
}

func cacheSpec(c *peerpb.Cache) layout.Spec {
	rank, stage, _ := RanksOf(c) // layout.New checks them
	spec := layout.Spec{
		Model: c.GetModel(), Format: c.GetFormat(), TPSize: rank.Size, TPRank: rank.Index, PPSize: stage.Size, PPRank: stage.Index,
	}
	for _, g := range c.GetGroups() {
		spec.Groups = append(spec.Groups, layout.GroupSpec{
			Name: g.GetName(), DType: g.GetDtype(), Format: g.GetFormat(), Order: g.GetOrder(),
			Layers: int(g.GetLayers()), LayerRange: []int{int(g.GetFirstLayer()), int(g.GetEndLayer())},
			KVHeads: int(g.GetKvHeads()), Vectors: int(g.GetVectors()), HeadSize: int(g.GetHeadSize()),
			Blocks: int(g.GetBlocks()), BlockSize: int(g.GetBlockSize()), TakeTurns: g.GetTakeTurns(),
		})
	}
	return spec
}

// A GroupTable is a table in one of a producer's groups. Group is nil if a peer named one that
// the producer does not have.
type GroupTable struct {
	Group *layout.Group
	layout.Table
	Omitted int // see Table
}

// TablesProto returns tables as they are sent.
func TablesProto(tables []GroupTable) (all []*peerpb.Table) {
	for _, t := range tables {
		all = append(all, &peerpb.Table{Group: t.Group.Name, SkipTokens: int64(t.Skip), Tokens: int64(t.End), Blocks: t.Blocks, Omitted: uint32(t.Omitted)})
	}
	return all
}

// ParseTables is the reverse of TablesProto. It checks nothing.
func ParseTables(producer *layout.Geometry, listed []*peerpb.Table) (all []GroupTable) {
	for _, t := range listed {
		span := layout.Span{Skip: int(t.GetSkipTokens()), End: int(t.GetTokens())}
		all = append(all, GroupTable{producer.Group(t.GetGroup()), layout.Table{Span: span, Blocks: t.GetBlocks()}, int(t.GetOmitted())})
	}
	return all
}
