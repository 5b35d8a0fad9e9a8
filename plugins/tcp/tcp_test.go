package tcp

import (
	"math/rand/v2"
	"testing"
)

func TestReadCopiesExactlyThePlan(t *testing.T) {
	const size = 4 << 20
	producer, consumer := start(t, size, nil), start(t, size, nil)
	c := connect(t, consumer, producer.Address())
	r := rand.New(rand.NewPCG(1, 2))
	for _, longest := range []int{200, 2 * packBelow, 10_000, 2 * batchBytes} {
		requireRead(t, c, consumer, producer, scattered(r, size, longest)...)
	}
}
