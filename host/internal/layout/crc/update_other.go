//go:build !amd64

package crc

// Update adds each piece to its sum.
func Update(sums *[Ways]uint32, pieces *[Ways][]byte) { updatePortably(sums, pieces, 0) }
