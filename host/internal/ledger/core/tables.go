package core

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

// An Extent is a request's tokens in one group, as an engine gives them.
type Extent struct {
	// Group is empty in a request that names no groups, and then stands for layout.DefaultGroup.
	Group  string
	Blocks []int // the block table, from entry FirstBlock on
	layout.Span
	// ToOfferEnd makes a pull go up to the offer's last token, whatever End says.
	ToOfferEnd bool
	// FirstBlock leaves out entries that hold none of the tokens or, in an extension, are offered already.
	FirstBlock int
}

// A Table is an Extent that has been checked.
type Table struct {
	layout.Table
	Named      bool     // the request includes this group
	ToOfferEnd bool     // End is not known yet: see Extent
	Omitted    int      // how many blocks are missing at the start of Blocks, because of FirstBlock or on the wire
	Planned    int      // the token up to which a pull's reads have been planned
	Reserved   []uint32 // Blocks, and with ToOfferEnd also those that may turn out not to be needed
}

// Tables has an entry for each group of the cache, by its index.
type Tables []Table

// NewTables checks a request's extents.
func (b *Book) NewTables(extents []Extent) (Tables, error) { return b.newTables(extents, false) }

// GrownTables checks those of an open offer's extension.
func (b *Book) GrownTables(extents []Extent) (Tables, error) { return b.newTables(extents, true) }

func (b *Book) newTables(extents []Extent, mayOmit bool) (Tables, error) {
	all := make(Tables, len(b.blocks))
	for _, e := range extents {
		g, err := b.group(e.Group)
		if err != nil {
			return nil, err
		}
		t := Table{Named: true, ToOfferEnd: e.ToOfferEnd}
		if e.ToOfferEnd {
			t.Table, t.Reserved, err = b.blocks[g.Index].tableToOfferEnd(e.Blocks, e.Skip)
		} else {
			t.Table, t.Omitted, err = b.blocks[g.Index].table(e.Blocks, e.FirstBlock, e.Span)
			t.Reserved = t.Blocks
		}
		if err == nil && (t.Omitted > 0 && !mayOmit || e.ToOfferEnd && e.FirstBlock != 0) {
			err = fmt.Errorf("%w: first_block needs tokens, and may leave out only blocks before skip_tokens", ErrInvalid)
		}
		if err != nil {
			return nil, b.InGroup(g.Index, err)
		}
		all[g.Index] = t
	}
	return all, nil
}

func (b *Book) group(name string) (*layout.Group, error) {
	cache := b.cache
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

// InGroup adds a group's name to an error about it, unless the cache is plain.
func (b *Book) InGroup(index int, err error) error {
	if b.cache.Plain() {
		return err
	}
	return fmt.Errorf("%w (in the group %s)", err, b.cache.Groups[index].Name)
}

// CheckFree returns nil if a request of that kind can reserve every table's blocks.
func (b *Book) CheckFree(all Tables, kind Kind) error {
	for i := range all {
		if err := b.blocks[i].checkFree(all[i].Reserved, kind); err != nil {
			return b.InGroup(i, err)
		}
	}
	return nil
}

// size counts the reserved blocks.
func (all Tables) size() (blocks int) {
	for i := range all {
		blocks += len(all[i].Reserved)
	}
	return blocks
}
