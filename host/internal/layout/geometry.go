// Package layout knows where a token's keys and values lie in an arena, which ranks read from
// which, and how to get the bytes from one layout into another. All of it is pure computation.
package layout

import (
	"fmt"
	"slices"
)

const (
	// MaxRanks bounds the ranks of an engine, over all its stages.
	MaxRanks = 1024
	// MaxGroups bounds the groups of a cache.
	MaxGroups = 1024
	// DefaultGroup names the group of a cache or a request that names none.
	DefaultGroup = "kv"

	// Groups start at multiples of this, so that an engine can map or pin each on its own.
	groupAlignment = 4096
)

// A Spec describes one rank's cache as a config or a peer gives it. host.Cache documents the fields.
type Spec struct {
	Model, Format  string
	TPSize, TPRank int
	PPSize, PPRank int
	Groups         []GroupSpec
}

// A Geometry is a valid Spec, laid out: its groups follow each other in the arena.
type Geometry struct {
	Model, Format string
	Rank, Stage   Rank // this rank's place in its stage, and that stage's place in the pipeline
	Groups        []*Group

	byName map[string]*Group
	bytes  int
}

// A Problem is what is wrong with one field of a Spec, such as tp_rank or groups[1].dtype.
type Problem struct{ Key, Message string }

type problems []Problem

func (p *problems) add(key, format string, args ...any) {
	*p = append(*p, Problem{key, fmt.Sprintf(format, args...)})
}

// count reports whether n is from 1 to most, and adds a problem if not.
func (p *problems) count(key string, n, most int) bool {
	switch {
	case n == 0:
		p.add(key, "is required, and must be at least 1")
	case n < 0 || n > most:
		p.add(key, "is %d, and must be from 1 to %d", n, most)
	}
	return n > 0 && n <= most
}

func (p *problems) rank(prefix string, r Rank, most int) {
	if p.count(prefix+"_size", r.Size, most) && !r.Valid() {
		p.add(prefix+"_rank", "is %d, and must be from 0 to %d", r.Index, r.Size-1)
	}
}

// New checks s and works out its layout. It returns either a geometry or all of the problems.
func New(s Spec) (*Geometry, []Problem) {
	g := &Geometry{
		Model: s.Model, Format: s.Format, Rank: Rank{s.TPRank, s.TPSize}, Stage: Rank{s.PPRank, s.PPSize},
		byName: make(map[string]*Group, len(s.Groups)),
	}
	var p problems
	if g.Model == "" {
		p.add("model", "is required")
	}
	if len(s.Groups) == 0 || len(s.Groups) > MaxGroups {
		p.add("groups", "has %d entries, and must have from 1 to %d", len(s.Groups), MaxGroups)
		return nil, p
	}
	for i, spec := range s.Groups {
		group, found := newGroup(spec, g.Rank)
		if _, repeated := g.byName[spec.Name]; repeated && spec.Name != "" {
			found.add("name", "is %q for the second time", spec.Name)
		}
		for _, f := range found {
			p.add(fmt.Sprintf("groups[%d].%s", i, f.Key), "%s", f.Message)
		}
		if g.byName[spec.Name] = group; group != nil {
			group.Index, group.Offset = i, (g.bytes+groupAlignment-1)&^(groupAlignment-1)
			g.Groups, g.bytes = append(g.Groups, group), group.Offset+group.Bytes
		}
	}
	if i := slices.IndexFunc(s.Groups, func(group GroupSpec) bool {
		return min(group.KVHeads, s.TPSize) > 0 && !Shardable(group.KVHeads, s.TPSize)
	}); i >= 0 {
		p.add("tp_size", "is %d, and must divide kv_heads (%d) or be a multiple of it", s.TPSize, s.Groups[i].KVHeads)
	}
	p.rank("tp", g.Rank, MaxRanks)
	p.rank("pp", g.Stage, max(MaxRanks/max(s.TPSize, 1), 1))
	if g.bytes > maxBytes {
		p.add("groups", "make a cache of more than 1 PiB")
	}
	if p != nil {
		return nil, p
	}
	return g, nil
}

// Bytes returns the size of the arena. A stage that holds no layer at all still has a page.
func (g *Geometry) Bytes() int {
	if g.bytes == 0 {
		return groupAlignment
	}
	return g.bytes
}

// Group returns the group of that name, or nil.
func (g *Geometry) Group(name string) *Group { return g.byName[name] }

// Plain reports whether a config can describe the cache without groups. Messages about it then name none.
func (g *Geometry) Plain() bool {
	only := g.Groups[0]
	return len(g.Groups) == 1 && g.Stage.Size == 1 && only.Name == DefaultGroup && only.Format == "" &&
		only.layers.Len() == only.Layers && (only.Vectors == 2 || only.KVHeads == 1)
}
