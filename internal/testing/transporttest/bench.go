package transporttest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/sdk"
)

// BenchmarkRead shows that a slice's allocations do not grow with its segments.
func BenchmarkRead(b *testing.B, p sdk.Plugin, sliceBytes int) {
	producer, consumer := Open(b, p, 2*sliceBytes, nil), Open(b, p, 2*sliceBytes, nil)
	c := Connect(b, consumer, producer.Address())
	for _, count := range []int{64, 512, 4096} {
		b.Run(fmt.Sprintf("segments=%d", count), func(b *testing.B) {
			slice := strided(b, count, sliceBytes)
			b.SetBytes(int64(sliceBytes))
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
func strided(b *testing.B, count, sliceBytes int) sdk.Plan {
	size := sliceBytes / count
	p := plan.Plan{Shapes: []plan.Shape{{{Count: count, Src: 2 * size, Dst: 2 * size}}}}
	p.Add(plan.Run{Len: size})
	encoded, err := proto.Marshal(p.Proto())
	require.NoError(b, err)
	slice, err := sdk.DecodePlan(encoded, []sdk.Region{{Data: make([]byte, 2*sliceBytes)}})
	require.NoError(b, err)
	return slice
}

// BenchmarkSmallRead shows what a read costs apart from its bytes.
func BenchmarkSmallRead(b *testing.B, p sdk.Plugin) {
	producer, consumer := Open(b, p, 4096, nil), Open(b, p, 4096, nil)
	c, slice := Connect(b, consumer, producer.Address()), sdk.NewPlan(sdk.Segment{Len: 4096})
	b.ReportAllocs()
	for b.Loop() {
		if err := c.Read(b.Context(), slice); err != nil {
			b.Fatal(err)
		}
	}
}
