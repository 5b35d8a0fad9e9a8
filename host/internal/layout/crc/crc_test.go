package crc

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestUpdateAgreesWithTheStandardLibrary(t *testing.T) {
	data, r := noise(4096), rand.New(rand.NewPCG(1, 1))
	var got, portable, want [Ways]uint32
	for round := range 2000 {
		var pieces [Ways][]byte
		for i := range pieces {
			length := round % 300
			if round%3 == 0 {
				length = r.IntN(100)
			}
			pieces[i] = data[r.IntN(1000):][:length]
			want[i] = crc32.Update(want[i], castagnoli, pieces[i])
		}
		Update(&got, &pieces)
		updatePortably(&portable, &pieces, 0)
		require.Equal(t, want, got)
		require.Equal(t, want, portable)
	}
}

func TestJoinGivesTheSumOfTheWhole(t *testing.T) {
	data := noise(1 << 20)
	for _, length := range []int{0, 1, 2, 7, 256, 4095, 300_001} {
		head, sums := data[:13], make([]uint32, 3)
		for i := range sums {
			sums[i] = crc32.Checksum(data[len(head)+i*length:][:length], castagnoli)
		}
		want := crc32.Checksum(data[:len(head)+len(sums)*length], castagnoli)
		require.Equal(t, want, Join(crc32.Checksum(head, castagnoli), sums, length), length)
	}
}
