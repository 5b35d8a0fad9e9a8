package limit

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

func init() {
	if cpu.X86.HasAVX2 {
		Copies["non-temporal"] = nonTemporal
	}
}

func nonTemporal(dst, src [][]byte) {
	for i, to := range dst {
		if from := src[i][:len(to)]; (uintptr(unsafe.Pointer(&to[0]))|uintptr(len(to)))%128 == 0 {
			copyAround(&to[0], &from[0], len(to))
		} else {
			copy(to, from)
		}
	}
	sfence()
}

// copyAround copies around the cache. dst and n are multiples of 128, and n is positive.
//
//go:noescape
func copyAround(dst, src *byte, n int)

func sfence()
