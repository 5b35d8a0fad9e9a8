//go:build !amd64

package tcp

func scatter(pieces [][]byte, packed []byte) { scatterPortably(pieces, packed) }

func prefetch(*byte, int) {}
