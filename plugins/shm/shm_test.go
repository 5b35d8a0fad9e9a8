package shm

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestReadCopiesExactlyThePlan(t *testing.T) {
	for _, nonTemporal := range []string{"true", "false"} {
		t.Run("non_temporal="+nonTemporal, func(t *testing.T) {
			const size = 2 << 20
			producer, consumer := start(t, size, nil), start(t, size, map[string]string{"non_temporal": nonTemporal})
			require.Equal(t, canStream && nonTemporal == "true", consumer.NonTemporal)
			c := connect(t, consumer, producer.Address())
			r := rand.New(rand.NewPCG(1, 2))
			for _, longest := range []int{70, 600, 5000, 200_000} {
				requireRead(t, c, consumer, producer, scattered(r, size, longest)...)
			}
		})
	}
}
