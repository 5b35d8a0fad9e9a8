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
			copyNonTemporal(&to[0], &from[0], len(to))
		} else {
			copy(to, from)
		}
	}
	sfence()
}

// copyNonTemporal copies with stores that bypass the cache. dst and n are multiples of 128, and n > 0.
//
//go:noescape
func copyNonTemporal(dst, src *byte, n int)

func sfence()
