package consumer

import (
	"fmt"
	"iter"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

// A producer's ranks that hold the same heads may take turns in offering them, so that each has to put only
// its share into its arena. We claim at all of them, and read a group from the one whose offer has it.

// overlaps yields what the pull reads from this source.
func (s *source) overlaps() iter.Seq[layout.Overlap] {
	return func(yield func(layout.Overlap) bool) {
		for _, o := range s.producer.overlaps {
			if (!o.Src.TakeTurns || s.offered[o.Src.Index].Named) && !yield(o) {
				return
			}
		}
	}
}

// checkTurns returns an error unless exactly one rank offers each piece that the pull wants. While an offer
// is open, it returns the indexes of such groups instead, which must wait for a later round.
func (p *pull) checkTurns(last bool) (skipped []int, err error) {
	var offers map[layout.Piece]int
	for _, s := range p.sources {
		for o := range s.overlaps() {
			if o.Src.TakeTurns {
				if offers == nil {
					offers = map[layout.Piece]int{}
				}
				offers[o.Piece()]++
			}
		}
	}
	for _, s := range p.sources {
		for _, o := range s.producer.overlaps {
			switch {
			case !o.Src.TakeTurns || !wanted(&p.Tables[o.Dst.Index]) || offers[o.Piece()] == 1:
			case last:
				return nil, fmt.Errorf("the producer's ranks take turns with the group %s, and %d of those with the same heads offer it", o.Dst.Name, offers[o.Piece()])
			default:
				skipped = append(skipped, o.Dst.Index)
			}
		}
	}
	return skipped, nil
}
