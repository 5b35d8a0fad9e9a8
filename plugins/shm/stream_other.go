//go:build !amd64

package shm

const canStream = false

func stream(dst, src []byte) { copy(dst, src) }

func prefetch(*byte, int) {}

func storeFence() {}
