package layout

import (
	"context"

	"github.com/kvhaul/kvhaul/host/internal/layout/crc"
)

const (
	// minSpread is the fewest bytes that are worth more than one core.
	minSpread = 1 << 20
	// maxPiece is the most that is summed in one call of assembly code, which Go's scheduler cannot interrupt.
	maxPiece = 1 << 20
)

// A Spread runs job for each number below jobs, perhaps several at once, and waits for them.
type Spread func(jobs int, job func(int))

// InTurn is the Spread that runs one job at a time.
func InTurn(jobs int, job func(int)) {
	for n := range jobs {
		job(n)
	}
}

// Checksum returns the CRC-32C of the selections' vectors. It takes each selection's in the order
// layer, kv, token, head, so the result is the same in every layout.
func Checksum(ctx context.Context, arena []byte, selections []Selection, spread Spread) (sum uint32, err error) {
	for _, s := range selections {
		if s.Bytes() == 0 {
			continue
		}
		run := spread
		if s.Bytes() < minSpread {
			run = InTurn
		}
		// A plane is one layer's keys, or its values. Planes are summed apart, and the sums joined.
		planes := make([]uint32, s.layers.Len()*s.group.Vectors)
		run((len(planes)+crc.Ways-1)/crc.Ways, func(n int) {
			if first := n * crc.Ways; ctx.Err() == nil {
				s.sumTogether(arena, first, planes[first:min(first+crc.Ways, len(planes))])
			}
		})
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		sum = crc.Join(sum, planes, s.Bytes()/len(planes))
	}
	return sum, nil
}

// sumTogether sums several planes in one pass, starting with plane first. That works because every plane has its
// pieces at the same offsets.
func (s Selection) sumTogether(arena []byte, first int, sums []uint32) {
	g := s.group
	var bases [crc.Ways]int
	for i := range sums {
		bases[i] = (first+i)/g.Vectors*g.stride[layerAxis] + (first+i)%g.Vectors*g.stride[kvAxis]
	}
	var running [crc.Ways]uint32 // a local copy, since another core writes to the cache line of sums
	var start, end int
	flush := func() {
		var pieces [crc.Ways][]byte
		for i := range sums {
			pieces[i] = arena[bases[i]+start : bases[i]+end]
		}
		crc.Update(&running, &pieces)
	}

	// The hardware is several times faster on long pieces, so neighbours are summed as one.
	piece, pieces := g.vector, s.heads.Len()
	if g.stride[headAxis] == g.vector {
		piece, pieces = piece*pieces, 1
	}
	token := s.cursor()
	for range s.span.End - s.span.Skip {
		at := token.offset()
		token.advance(1)
		for range pieces {
			if at != end || end-start >= maxPiece {
				flush()
				start = at
			}
			end, at = at+piece, at+g.stride[headAxis]
		}
	}
	flush()
	copy(sums, running[:])
}
