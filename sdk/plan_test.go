package sdk

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAfterLeavesTheRestForAPeer(t *testing.T) {
	p := NewPlan(Segment{Src: 0, Dst: 50, Len: 10}, Segment{Src: 30, Dst: 0, Len: 5})
	for n, want := range map[int][]Segment{
		-1: {{0, 50, 10}, {30, 0, 5}},
		3:  {{3, 53, 7}, {30, 0, 5}},
		10: {{30, 0, 5}},
		14: {{34, 4, 1}},
		15: nil,
		16: nil,
	} {
		encoded, err := p.After(n).MarshalBinary()
		require.NoError(t, err)
		rest, err := DecodePlan(encoded, []Region{{Data: make([]byte, 35)}})
		require.NoError(t, err)
		assert.Equal(t, want, slices.Collect(rest.Segments()), "after %d", n)
	}
}
