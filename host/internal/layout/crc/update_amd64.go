package crc

import "golang.org/x/sys/cpu"

// Update adds each piece to its sum. It is fastest when all are of one length.
func Update(sums *[Ways]uint32, pieces *[Ways][]byte) {
	n := 0
	if cpu.X86.HasSSE42 {
		n = min(len(pieces[0]), len(pieces[1]), len(pieces[2]), len(pieces[3])) &^ 15
	}
	if n > 0 {
		updateWords(sums, &pieces[0][0], &pieces[1][0], &pieces[2][0], &pieces[3][0], n)
	}
	updatePortably(sums, pieces, n)
}

// updateWords adds n bytes, a positive multiple of 16, from each of a, b, c and d.
//
//go:noescape
func updateWords(sums *[Ways]uint32, a, b, c, d *byte, n int)
