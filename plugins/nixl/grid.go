package nixl

import (
	"context"
	"sync"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
	"github.com/kvhaul/kvhaul/sdk"
)

const (
	// cellsPerSegment is how many cells can be prepared in the time that a grid
	// saves on one segment.
	cellsPerSegment = 4

	// maxCellsPerSegment is the length from which a segment is cheaper by its
	// address than by the indices of its cells.
	maxCellsPerSegment = 64

	// maxCells bounds one list, which takes 24 bytes a cell while it is built.
	maxCells = 4 << 20

	// maxSizes bounds how many cell sizes a demand keeps count of.
	maxSizes = 64
)

// A grid is both sides' arenas as prepared lists of equal cells. A segment made
// of whole cells is then a few integers to NIXL, where otherwise it costs two
// calls into C and two look-ups. A plugin is told nothing of the cache's
// geometry, so the size of a cell is learnt from the reads.
type grid struct {
	cell          int
	local, remote *capi.List
}

// locate returns the first cell of s on each side and how many it covers, which
// is zero if it does not lie on the grid.
func (g *grid) locate(s sdk.Segment) (to, from, cells int) {
	to, from, cells = s.Dst/g.cell, s.Src/g.cell, s.Len/g.cell
	if to*g.cell != s.Dst || from*g.cell != s.Src || cells*g.cell != s.Len {
		return 0, 0, 0
	}
	return to, from, cells
}

// A demand decides when preparing a grid pays. That is once the segments which the grid would have served have
// cost as much extra time as preparing it takes. So a single small pull prepares nothing, and no sequence of reads
// spends more time on grids than they save.
type demand struct {
	mu     sync.Mutex
	missed map[int]int // segments, by the largest cell that they are made of
}

// add counts segments that were read without a grid, between arenas of the
// given sizes. It returns the cell size of a grid that is now due, or zero.
func (d *demand) add(segments []sdk.Segment, ours, theirs int) (cell int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.missed == nil || len(d.missed) > maxSizes {
		d.missed = map[int]int{}
	}
	for _, s := range segments {
		cell := gcd(s.Src, gcd(s.Dst, s.Len))
		if max(ours, theirs)/cell > maxCells || s.Len/cell > maxCellsPerSegment {
			continue
		}
		if d.missed[cell]++; d.missed[cell]*cellsPerSegment >= (ours+theirs)/cell {
			d.missed = nil
			return cell
		}
	}
	return 0
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// prepareIfDue counts a finished window, and prepares a grid if one now pays. It ignores a failure to do so, since
// reads work without a grid.
func (p *peer) prepareIfDue(ctx context.Context, w *window) {
	if len(w.offGrid) == 0 {
		return
	}
	ours, theirs := p.t.self.Regions[0], p.regions[0]
	cell := p.demand.add(w.offGrid, int(ours.Len), int(theirs.Len))
	if cell == 0 {
		return
	}
	g := &grid{cell: cell}
	var err error
	if g.local, err = p.t.prepare(ctx, capi.Local, ours, cell); err == nil {
		if g.remote, err = p.t.prepare(ctx, p.name, theirs, cell); err == nil {
			p.setGrid(g)
			return
		}
		g.local.Release()
	}
	p.t.log.Debug("reading on without prepared lists", "error", err)
}

// prepare lists the cells of r. That can take most of a second, so it heeds ctx.
func (t *transport) prepare(ctx context.Context, agent string, r region, cell int) (*capi.List, error) {
	list, err := t.reader.Prepare(agent, func(yield func(capi.Span) bool) {
		for i := range int(r.Len) / cell {
			if !yield(r.span(i*cell, cell)) || ctx.Err() != nil {
				return
			}
		}
	})
	if err == nil && ctx.Err() != nil {
		list.Release()
		return nil, ctx.Err()
	}
	return list, err
}

// setGrid replaces the peer's grid with g, which may be nil.
func (p *peer) setGrid(g *grid) {
	p.mu.Lock()
	old := p.grid
	p.grid = g
	p.mu.Unlock()
	if old != nil {
		old.local.Release()
		old.remote.Release()
	}
}
