package core

import (
	"fmt"
	"math"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

// beingWritten is the value in blockUsage.users of a block that a pull has reserved.
const beingWritten = -1

// blockUsage tracks the blocks of one group that live requests have, so that no block is written
// while another request depends on it. quota.MemoryBeside allows for its size.
type blockUsage struct {
	group *layout.Group
	users []int32 // by block: how many offers have it, or beingWritten
	seen  []bool  // scratch space for check, all false between calls
}

func newBlockUsage(g *layout.Group) blockUsage {
	return blockUsage{group: g, users: make([]int32, g.Blocks), seen: make([]bool, g.Blocks)}
}

// check returns an error unless every entry is -1 or a block of the cache, listed once.
func (b *blockUsage) check(entries []int) (err error) {
	checked := 0
	for i, block := range entries {
		if block < -1 || block >= len(b.users) {
			err = fmt.Errorf("%w: blocks[%d] is %d, and the cache has blocks 0 to %d", ErrInvalid, i, block, len(b.users)-1)
			break
		}
		if block >= 0 && b.seen[block] {
			err = fmt.Errorf("%w: block %d is listed twice", ErrInvalid, block)
			break
		}
		if checked++; block >= 0 {
			b.seen[block] = true
		}
	}
	for _, block := range entries[:checked] {
		if block >= 0 {
			b.seen[block] = false
		}
	}
	return err
}

// table returns the part of an engine's block table that holds the span's tokens. entries is that table from
// the entry with the index from on. omitted counts the span's blocks before that, which the result lacks too.
func (b *blockUsage) table(entries []int, from int, span layout.Span) (t layout.Table, omitted int, err error) {
	if span.Skip < 0 || span.Skip > span.End {
		return t, 0, fmt.Errorf("%w: skip_tokens is %d and tokens is %d, but 0 <= skip_tokens <= tokens must hold", ErrInvalid, span.Skip, span.End)
	}
	if from < 0 || from > math.MaxInt32 {
		return t, 0, fmt.Errorf("%w: first_block is %d, and must be an index into the block table", ErrInvalid, from)
	}
	if err := b.check(entries); err != nil {
		return t, 0, err
	}
	first, end := b.group.Entries(span)
	omitted = min(max(from, first), end) - first
	if first += omitted; first < end && end > from+len(entries) {
		return t, 0, fmt.Errorf("%w: %d tokens need %d blocks of %d, and %d are listed", ErrInvalid, span.End, end, b.group.BlockSize, from+len(entries))
	}
	t = layout.Table{Span: span, Blocks: make([]uint32, end-first)}
	for i := first; i < end; i++ {
		if entries[i-from] < 0 {
			return t, 0, fmt.Errorf("%w: blocks[%d] is -1, but holds some of the tokens from %d to %d", ErrInvalid, i-from, span.Skip, span.End)
		}
		t.Blocks[i-first] = uint32(entries[i-from])
	}
	return t, omitted, nil
}

// tableToOfferEnd is like table, for a pull that does not know its last token yet. It starts at the block
// that holds token skip. The table has the blocks from there up to the first -1, which are those that the
// pull can use. all has the blocks after that -1 too, since the pull reserves every one.
func (b *blockUsage) tableToOfferEnd(entries []int, skip int) (t layout.Table, all []uint32, err error) {
	if skip < 0 {
		return t, nil, fmt.Errorf("%w: skip_tokens is %d, and must not be negative", ErrInvalid, skip)
	}
	if err := b.check(entries); err != nil {
		return t, nil, err
	}
	t.Span = layout.Span{Skip: skip, End: skip}
	rest := entries[min(skip/b.group.BlockSize, len(entries)):]
	all = make([]uint32, 0, len(rest))
	for i, block := range rest {
		if block >= 0 {
			if all = append(all, uint32(block)); len(all) == i+1 {
				t.Blocks = all
			}
		}
	}
	return t, all, nil
}

// checkFree returns nil if the blocks can be reserved for a request of that kind. Offers may share
// blocks, but a pull needs its own.
func (b *blockUsage) checkFree(blocks []uint32, kind Kind) error {
	for _, block := range blocks {
		switch users := b.users[block]; {
		case users == beingWritten:
			return fmt.Errorf("%w: block %d is being written by a pull", ErrConflict, block)
		case users > 0 && kind == Pull:
			return fmt.Errorf("%w: block %d belongs to an offer that has not ended", ErrConflict, block)
		}
	}
	return nil
}

func (b *blockUsage) reserve(blocks []uint32, kind Kind) {
	for _, block := range blocks {
		if kind == Pull {
			b.users[block] = beingWritten
		} else {
			b.users[block]++
		}
	}
}

func (b *blockUsage) release(blocks []uint32) {
	for _, block := range blocks {
		b.users[block] = max(b.users[block]-1, 0)
	}
}
