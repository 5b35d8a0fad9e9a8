package layout

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Peers of different versions must agree on these for ever.
func TestSettlers(t *testing.T) {
	for _, c := range []struct {
		name               string
		kvHeads, consumers int
		want               [][]int // by producer rank
	}{
		{"4 to 2", 8, 2, [][]int{{0}, {0}, {1}, {1}}},
		{"2 to 4", 8, 4, [][]int{{0, 1}, {2, 3}}},
		{"3 to 2", 12, 2, [][]int{{0}, {0, 1}, {1}}},
		{"one latent, 2 to 4", 1, 4, [][]int{{0, 1}, {2, 3}}},
		{"one latent, 4 to 2", 1, 2, [][]int{{0}, {0}, {1}, {1}}},
		{"more ranks than heads", 2, 1, [][]int{{0}, {0}, {0}, {0}}},
	} {
		for p, want := range c.want {
			assert.Equal(t, want, Settlers(c.kvHeads, Rank{p, len(c.want)}, c.consumers), "%s, rank %d", c.name, p)
		}
	}
}

func TestReplicasShareTheReadersEvenly(t *testing.T) {
	for producers := 1; producers <= 9; producers++ {
		for consumers := 1; consumers <= 9; consumers++ {
			total := 0
			for p := range producers {
				readers := 0
				for c := range consumers {
					readers += Reads(1, Rank{p, producers}, Rank{c, consumers}).Count
				}
				require.LessOrEqual(t, readers, (consumers+producers-1)/producers, "%d to %d", producers, consumers)
				total += readers
			}
			require.Equal(t, consumers, total, "%d to %d", producers, consumers)
		}
	}
}

func TestWholeProducerSaysWhatIsWrong(t *testing.T) {
	rank := func(index, size, blockSize int) *Geometry {
		s := llama70B(4, blockSize, size)
		s.TPRank = index
		return mustNew(t, s)
	}
	assert.NoError(t, WholeProducer([]*Geometry{rank(1, 2, 16), rank(0, 2, 16)}))
	assert.ErrorContains(t, WholeProducer([]*Geometry{rank(0, 4, 16), rank(2, 4, 16)}), "ranks [1 3] are missing")
	assert.ErrorContains(t, WholeProducer([]*Geometry{rank(1, 2, 16), rank(1, 2, 16)}), "two tickets are from rank 1")
	assert.ErrorContains(t, WholeProducer([]*Geometry{rank(0, 2, 16), rank(3, 4, 16)}), "mix two producers")
	assert.ErrorContains(t, WholeProducer([]*Geometry{rank(0, 2, 16), rank(1, 2, 32)}), "mix two producers")
}
