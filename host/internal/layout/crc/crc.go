// Package crc computes the CRC-32C of several messages side by side, and that of their concatenation.
//
// hash/crc32 hops between three places in one message, which defeats the processor's prefetcher: on
// bytes that are not in the cache it reaches half the speed.
package crc

import "hash/crc32"

// Ways is how many messages Update takes.
const Ways = 4

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func updatePortably(sums *[Ways]uint32, pieces *[Ways][]byte, from int) {
	for i, p := range pieces {
		if len(p) > from {
			sums[i] = crc32.Update(sums[i], castagnoli, p[from:])
		}
	}
}

// one is the polynomial 1. A CRC has its lowest power in the highest bit.
const one = 1 << 31

// Join returns the sum of a concatenation of messages. head is the sum of the first, and sums are those of the
// others, which have length bytes each.
func Join(head uint32, sums []uint32, length int) uint32 {
	// To append a byte multiplies what came before by x⁸.
	shift := uint32(one)
	for power := uint32(one >> 8); length > 0; length, power = length/2, multiply(power, power) {
		if length%2 == 1 {
			shift = multiply(shift, power)
		}
	}
	for _, sum := range sums {
		head = multiply(head, shift) ^ sum
	}
	return head
}

// multiply is modulo the CRC's polynomial.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a, b = a<<1, b>>1^(b&1*crc32.Castagnoli) {
		product ^= a >> 31 * b
	}
	return product
}
