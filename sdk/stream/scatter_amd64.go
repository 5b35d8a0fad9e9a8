package stream

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const cacheLine = 64

// scatter fills pieces from packed, which is as long as all of them. Pieces of whole cache lines
// are written around the cache, which is twice as fast as fetching each line only to replace it.
func scatter(pieces [][]byte, packed []byte) {
	if !cpu.X86.HasAVX2 {
		scatterPortably(pieces, packed)
		return
	}
	for _, p := range pieces {
		if from := packed[:len(p)]; (uintptr(unsafe.Pointer(&p[0]))|uintptr(len(p)))%cacheLine == 0 {
			storeLines(&p[0], &from[0], len(p)/cacheLine)
		} else {
			copy(p, from)
		}
		packed = packed[len(p):]
	}
	storeFence()
}

// storeLines copies at least one line. Other cores see it only after storeFence.
//
//go:noescape
func storeLines(dst, src *byte, lines int)

// prefetch asks for the n bytes at src to be brought into the cache.
//
//go:noescape
func prefetch(src *byte, n int)

func storeFence()
