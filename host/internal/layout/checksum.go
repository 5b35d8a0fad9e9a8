package layout

import (
	"context"
	"hash/crc32"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum returns the CRC-32C of a span's vectors for some of this rank's heads. It takes them
// in the order layer, kv, token, head, so the result is the same in every layout.
func (g *Geometry) Checksum(ctx context.Context, arena []byte, t Table, span Span, heads Heads) (uint32, error) {
	// The hardware is several times faster on long pieces, so neighbours are summed as one.
	piece, pieces := g.vector, heads.Count
	if g.stride[headAxis] == g.vector {
		piece, pieces = piece*heads.Count, 1
	}
	if span.Empty() {
		return 0, nil
	}
	first := g.cursor(t, span.Skip, heads.First)
	var crc uint32
	var start, end int
	for layer := range g.Layers {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		for kv := range g.size[kvAxis] {
			base := layer*g.stride[layerAxis] + kv*g.stride[kvAxis]
			token := first
			for range span.End - span.Skip {
				at := base + token.offset()
				token.advance(1)
				for range pieces {
					if at != end {
						crc, start = crc32.Update(crc, castagnoli, arena[start:end]), at
					}
					end, at = at+piece, at+g.stride[headAxis]
				}
			}
		}
	}
	return crc32.Update(crc, castagnoli, arena[start:end]), nil
}
