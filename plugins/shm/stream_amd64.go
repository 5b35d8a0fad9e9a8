package shm

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const cacheLine = 64

var canStream = cpu.X86.HasAVX2

// stream is copy for slices of one length, with stores that bypass the cache and so do not have
// to read each line before they write it. Other cores see them only after storeFence.
func stream(dst, src []byte) {
	head := min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst)))%cacheLine), len(dst))
	tail := head + (len(dst)-head)&^(cacheLine-1)
	if head > 0 {
		copy(dst[:head], src)
	}
	if tail > head {
		streamLines(&dst[head], &src[head:tail][0], tail-head)
	}
	if tail < len(dst) {
		copy(dst[tail:], src[tail:])
	}
}

// streamLines copies n bytes, a positive number of whole lines, to the start of a line.
//
//go:noescape
func streamLines(dst, src *byte, n int)

// prefetch asks for the n bytes at src to be brought into the cache.
//
//go:noescape
func prefetch(src *byte, n int)

func storeFence()
