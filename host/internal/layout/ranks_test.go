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
			s := llama70B(1, 1, len(c.want))
			s.TPRank, s.Groups[0].KVHeads = p, c.kvHeads
			assert.Equal(t, want, Settlers(mustNew(t, s), c.consumers), "%s, rank %d", c.name, p)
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
					readers += headsRead(1, false, Rank{p, producers}, Rank{c, consumers}).Len()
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
	check := func(ranks ...*Geometry) error {
		_, err := WholeProducer(ranks)
		return err
	}
	assert.NoError(t, check(rank(1, 2, 16), rank(0, 2, 16)))
	assert.ErrorContains(t, check(rank(0, 4, 16), rank(2, 4, 16)), "ranks [1, 3] are missing")
	assert.ErrorContains(t, check(rank(1, 2, 16), rank(1, 2, 16)), "two tickets are from rank 1")
	assert.ErrorContains(t, check(rank(0, 2, 16), rank(3, 4, 16)), "mix two producers")
	assert.ErrorContains(t, check(rank(0, 2, 16), rank(1, 2, 32)), "mix two producers")
	assert.ErrorContains(t, check(stage(t, 0, 0, 40)), "ranks [0 of stage 1] are missing")
	assert.ErrorContains(t, check(stage(t, 0, 0, 40), rank(0, 1, 16)), "mix two producers")
}

// stage returns one of two stages, which holds the layers from first to end.
func stage(t *testing.T, index, first, end int) *Geometry {
	s := llama70B(4, 16, 1)
	s.PPSize, s.PPRank, s.Groups[0].LayerRange = 2, index, []int{first, end}
	return mustNew(t, s)
}

func TestEachLayerComesFromExactlyOneStage(t *testing.T) {
	ours := stage(t, 0, 10, 50).Groups[0]
	assert.NoError(t, ours.CoveredBy([]*Geometry{stage(t, 0, 30, 80), stage(t, 1, 0, 30)}))
	assert.NoError(t, ours.CoveredBy([]*Geometry{stage(t, 0, 0, 0), stage(t, 1, 10, 50)}))
	assert.ErrorContains(t, ours.CoveredBy([]*Geometry{stage(t, 0, 0, 30), stage(t, 1, 31, 80)}), "none of the producer's stages holds layer 30")
	assert.ErrorContains(t, ours.CoveredBy([]*Geometry{stage(t, 0, 0, 30), stage(t, 1, 30, 49)}), "none of the producer's stages holds layer 49")
	assert.ErrorContains(t, ours.CoveredBy([]*Geometry{stage(t, 0, 0, 80), stage(t, 1, 0, 80)}), "two of the producer's stages hold layer 10")
	ours.Name = "other"
	assert.ErrorContains(t, ours.CoveredBy([]*Geometry{stage(t, 0, 0, 80)}), "no group other")
}
