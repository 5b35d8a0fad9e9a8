package ledger

// The side channel has two forms for a cache and for a request's tables. Hosts that know no groups
// understand only the first, so a plain cache always uses it. Nothing outside this file can tell.

import (
	"cmp"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// groupedDType is what a host that knows no groups shows as our dtype, when it refuses the cache.
const groupedDType = "(a cache with groups or stages, which needs a newer kvhaul)"

func cacheProto(g *layout.Geometry) *peerpb.Cache {
	c := &peerpb.Cache{Model: g.Model, Format: g.Format, TpSize: int64(g.Rank.Size), TpRank: int64(g.Rank.Index)}
	if g.Plain() {
		only := g.Groups[0]
		c.Dtype, c.Mla, c.Order = only.DType, only.Vectors == 1, only.Order
		c.Layers, c.KvHeads, c.HeadSize = int64(only.Layers), int64(only.KVHeads), int64(only.HeadSize)
		c.Blocks, c.BlockSize = int64(only.Blocks), int64(only.BlockSize)
		return c
	}
	c.Dtype, c.PpSize, c.PpRank = groupedDType, int64(g.Stage.Size), int64(g.Stage.Index)
	for _, s := range g.Groups {
		c.Groups = append(c.Groups, &peerpb.Group{
			Name: s.Name, Dtype: s.DType, Format: s.Format, Order: s.Order,
			Layers: int64(s.Layers), FirstLayer: int64(s.LayerRange[0]), EndLayer: int64(s.LayerRange[1]),
			KvHeads: int64(s.KVHeads), Vectors: int64(s.Vectors), HeadSize: int64(s.HeadSize),
			Blocks: int64(s.Blocks), BlockSize: int64(s.BlockSize),
		})
	}
	return c
}

// ranksOf returns a peer's place in its engine, which it has even if we cannot read its cache.
func ranksOf(c *peerpb.Cache) (rank, stage layout.Rank, ok bool) {
	rank = layout.Rank{Index: int(c.GetTpRank()), Size: int(c.GetTpSize())}
	stage = layout.Rank{Index: int(c.GetPpRank()), Size: cmp.Or(int(c.GetPpSize()), 1)}
	return rank, stage, rank.Valid() && stage.Valid() && rank.Size*stage.Size <= layout.MaxRanks
}

func cacheSpec(c *peerpb.Cache) layout.Spec {
	rank, stage, _ := ranksOf(c) // layout.New checks them
	spec := layout.Spec{
		Model: c.GetModel(), Format: c.GetFormat(), TPSize: rank.Size, TPRank: rank.Index, PPSize: stage.Size, PPRank: stage.Index,
	}
	groups := c.GetGroups()
	if len(groups) == 0 {
		groups = []*peerpb.Group{{
			Name: layout.DefaultGroup, Dtype: c.GetDtype(), Order: c.GetOrder(), Layers: c.GetLayers(), EndLayer: c.GetLayers(),
			KvHeads: c.GetKvHeads(), Vectors: 2, HeadSize: c.GetHeadSize(), Blocks: c.GetBlocks(), BlockSize: c.GetBlockSize(),
		}}
		if c.GetMla() {
			groups[0].Vectors = 1
		}
	}
	for _, g := range groups {
		spec.Groups = append(spec.Groups, layout.GroupSpec{
			Name: g.GetName(), DType: g.GetDtype(), Format: g.GetFormat(), Order: g.GetOrder(),
			Layers: int(g.GetLayers()), LayerRange: []int{int(g.GetFirstLayer()), int(g.GetEndLayer())},
			KVHeads: int(g.GetKvHeads()), Vectors: int(g.GetVectors()), HeadSize: int(g.GetHeadSize()),
			Blocks: int(g.GetBlocks()), BlockSize: int(g.GetBlockSize()),
		})
	}
	return spec
}

// A groupTable is a table in one of a producer's groups. From a peer, group is nil if it is unknown.
type groupTable struct {
	group *layout.Group
	layout.Table
}

func tablesProto(tables []groupTable) (all []*peerpb.Table) {
	for _, t := range tables {
		all = append(all, &peerpb.Table{Group: t.group.Name, SkipTokens: int64(t.Skip), Tokens: int64(t.End), Blocks: t.Blocks})
	}
	return all
}

// parseTables returns the tables of a message, which has them in plain if the producer's cache is.
func parseTables(producer *layout.Geometry, plain layout.Table, listed []*peerpb.Table) (all []groupTable) {
	if producer.Plain() {
		return []groupTable{{producer.Groups[0], plain}}
	}
	for _, t := range listed {
		all = append(all, groupTable{producer.Group(t.GetGroup()), layout.Table{Span: span(t), Blocks: t.GetBlocks()}})
	}
	return all
}

type spanProto interface {
	GetSkipTokens() int64
	GetTokens() int64
}

func span(m spanProto) layout.Span {
	return layout.Span{Skip: int(m.GetSkipTokens()), End: int(m.GetTokens())}
}

func setGranted(m *peerpb.Claimed, producer *layout.Geometry, tables []groupTable) {
	if producer.Plain() && len(tables) > 0 {
		m.SkipTokens, m.Tokens, m.Blocks = int64(tables[0].Skip), int64(tables[0].End), tables[0].Blocks
	} else {
		m.Tables = tablesProto(tables)
	}
}

func grantedTables(m *peerpb.Claimed, producer *layout.Geometry) []groupTable {
	return parseTables(producer, layout.Table{Span: span(m), Blocks: m.Blocks}, m.Tables)
}

// checksumProto takes tables without blocks, and at least one.
func checksumProto(producer *layout.Geometry, tables []groupTable, crc uint32) *peerpb.Checksum {
	if producer.Plain() {
		return &peerpb.Checksum{SkipTokens: int64(tables[0].Skip), Tokens: int64(tables[0].End), Crc32C: crc}
	}
	return &peerpb.Checksum{Tables: tablesProto(tables), Crc32C: crc}
}

func summedTables(m *peerpb.Checksum, producer *layout.Geometry) []groupTable {
	return parseTables(producer, layout.Table{Span: span(m)}, m.Tables)
}
