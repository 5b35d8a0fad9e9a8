package tcp

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/sdk"
)

// BenchmarkRead shows that a slice's allocations do not grow with its segments.
func BenchmarkRead(b *testing.B) {
	producer, consumer := start(b, 2*sliceBytes, nil), start(b, 2*sliceBytes, nil)
	c := connect(b, consumer, producer.Address())
	for _, count := range []int{64, 512, 4096} {
		b.Run(fmt.Sprintf("segments=%d", count), func(b *testing.B) {
			slice := strided(b, count, producer.regions)
			b.SetBytes(sliceBytes)
			b.ReportAllocs()
			for b.Loop() {
				if err := c.Read(b.Context(), slice); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// strided returns a slice of count segments in the form that the planner gives it: one run in a loop.
func strided(b *testing.B, count int, regions []sdk.Region) sdk.Plan {
	size := sliceBytes / count
	p := plan.Plan{Shapes: []plan.Shape{{{Count: count, Src: 2 * size, Dst: 2 * size}}}}
	p.Add(plan.Run{Len: size})
	encoded, err := proto.Marshal(p.Proto())
	require.NoError(b, err)
	slice, err := sdk.DecodePlan(encoded, regions)
	require.NoError(b, err)
	return slice
}

// BenchmarkSmallRead shows what a read costs apart from its bytes.
func BenchmarkSmallRead(b *testing.B) {
	producer, consumer := start(b, 4096, nil), start(b, 4096, nil)
	c, slice := connect(b, consumer, producer.Address()), sdk.NewPlan(sdk.Segment{Len: 4096})
	b.ReportAllocs()
	for b.Loop() {
		if err := c.Read(b.Context(), slice); err != nil {
			b.Fatal(err)
		}
	}
}
