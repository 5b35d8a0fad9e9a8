//go:build !amd64

package stream

func scatter(pieces [][]byte, packed []byte) { scatterPortably(pieces, packed) }

func prefetch(*byte, int) {}
