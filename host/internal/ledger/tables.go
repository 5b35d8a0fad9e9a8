package ledger

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

// An Extent is a request's tokens in one group, as an engine gives them.
type Extent struct {
	// Group is empty in a request that names no groups, and then stands for layout.DefaultGroup.
	Group  string
	Blocks []int // from token 0
	layout.Span
}

// A table is an Extent that has been checked.
type table struct {
	layout.Table
	named    bool     // the request includes this group
	open     bool     // a pull's, which goes up to the offer's last token, and does not know it yet
	planned  int      // a pull's rounds have come up to this token
	reserved []uint32 // the table's blocks, and an open one's spares
}

// tables has an entry for each group of the cache, by its index.
type tables []table

// newTables checks the extents of an offer or, with forWriting, of a pull.
func (l *Ledger) newTables(extents []Extent, write bool) (tables, error) {
	all := make(tables, len(l.blocks))
	for _, e := range extents {
		g, err := l.group(e.Group)
		if err != nil {
			return nil, err
		}
		t := table{named: true, open: write && e.End == 0}
		if t.open {
			t.Table, t.reserved, err = l.blocks[g.Index].openTable(e.Blocks, e.Skip)
		} else {
			t.Table, err = l.blocks[g.Index].table(e.Blocks, e.Span)
			t.reserved = t.Blocks
		}
		if err != nil {
			return nil, l.inGroup(g.Index, err)
		}
		all[g.Index] = t
	}
	return all, nil
}

func (l *Ledger) group(name string) (*layout.Group, error) {
	cache := l.cfg.Cache
	if g := cache.Group(cmp.Or(name, layout.DefaultGroup)); g != nil {
		return g, nil
	}
	var names []string
	for _, g := range cache.Groups {
		names = append(names, g.Name)
	}
	if name == "" {
		return nil, fmt.Errorf("%w: give blocks and tokens under groups, since this cache has the groups %.500s", ErrInvalid, strings.Join(names, ", "))
	}
	return nil, fmt.Errorf("%w: this cache has no group %.80q, only %.500s", ErrInvalid, name, strings.Join(names, ", "))
}

// inGroup adds a group's name to an error about it, unless the cache is plain.
func (l *Ledger) inGroup(index int, err error) error {
	if l.cfg.Cache.Plain() {
		return err
	}
	return fmt.Errorf("%w (in the group %s)", err, l.cfg.Cache.Groups[index].Name)
}

// checkFree returns nil if every table's blocks can be reserved.
func (l *Ledger) checkFree(all tables, write bool) error {
	for i := range all {
		if err := l.blocks[i].checkFree(all[i].reserved, write); err != nil {
			return l.inGroup(i, err)
		}
	}
	return nil
}

// size counts the reserved blocks.
func (all tables) size() (blocks int) {
	for i := range all {
		blocks += len(all[i].reserved)
	}
	return blocks
}

func (all tables) hasTokens() bool {
	return slices.ContainsFunc(all, func(t table) bool { return t.End > 0 })
}
