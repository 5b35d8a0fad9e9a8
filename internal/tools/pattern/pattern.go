// Package pattern gives every token of a request contents of its own, so that a byte that is
// wrong, misplaced or written late cannot hide.
//
// A vector's contents depend on the request's seed and on its group, global layer, kv, token and
// global head, and not on where it lies. What one cache was filled with can therefore be verified in
// another of any layout. The package is the check on the host's planner, so it shares no code with it.
package pattern

import (
	"fmt"
	"iter"
)

// A Request is some tokens in one group of a cache.
type Request struct {
	// Seed picks the contents.
	Seed uint64
	// Blocks is the block table from token 0. An entry that holds no covered token may be -1.
	Blocks []int
	// The tokens from SkipTokens up to Tokens are covered.
	SkipTokens, Tokens int
}

// A Mismatch is the first byte found that is not what it should be.
type Mismatch struct {
	Group                  string
	Layer, KV, Token, Head int
	Offset                 int // in the arena
	Got, Want              byte
}

func (m *Mismatch) Error() string {
	return fmt.Sprintf("byte %d of the arena (group %s, layer %d, kv %d, token %d, head %d) is %#02x, not %#02x",
		m.Offset, m.Group, m.Layer, m.KV, m.Token, m.Head, m.Got, m.Want)
}

// Fill writes r's contents into its tokens.
func (l *Layout) Fill(arena []byte, r Request) {
	for v := range l.vectors(r) {
		write(arena[v.offset:][:l.vector], v.series(r.Seed^l.salt))
	}
}

// Verify returns a *Mismatch unless r's tokens hold r's contents.
func (l *Layout) Verify(arena []byte, r Request) error {
	for v := range l.vectors(r) {
		if s := v.series(r.Seed ^ l.salt); !holds(arena[v.offset:][:l.vector], s) {
			return l.mismatch(arena, v, s)
		}
	}
	return nil
}

// WithPoison returns the same layout with another poison than PoisonByte. A producer that poisons
// its blocks needs one: a late read of them would otherwise put poison on poison, and go unseen.
func (l *Layout) WithPoison(b byte) *Layout {
	other := *l
	other.poison = repeated(b)
	return &other
}

// Poison sets every byte of r's tokens to the poison.
func (l *Layout) Poison(arena []byte, r Request) {
	for v := range l.vectors(r) {
		write(arena[v.offset:][:l.vector], l.poison)
	}
}

// VerifyPoison returns a *Mismatch unless r's tokens hold only poison.
func (l *Layout) VerifyPoison(arena []byte, r Request) error {
	for v := range l.vectors(r) {
		if !holds(arena[v.offset:][:l.vector], l.poison) {
			return l.mismatch(arena, v, l.poison)
		}
	}
	return nil
}

// Progress estimates what part of a transfer has landed in r's poisoned tokens, from 0 to 1. It
// looks at a few hundred vectors, so it is quick enough to be polled.
func (l *Layout) Progress(arena []byte, r Request) float64 {
	const side = 16
	if l.Bytes(r) == 0 {
		return 0
	}
	landed := 0
	for i := range side {
		for j := range side {
			layer, token := i*(l.layers-1)/(side-1), r.SkipTokens+j*(r.Tokens-r.SkipTokens-1)/(side-1)
			offset := layer*l.layerStride + j%l.kvs*l.kvStride + l.tokenOffset(r, token) + (i+j)%l.heads*l.headStride
			if !holds(arena[offset:][:l.vector], l.poison) {
				landed++
			}
		}
	}
	return float64(landed) / (side * side)
}

// PoisonAll sets every byte of b to PoisonByte.
func PoisonAll(b []byte) { write(b, poison) }

// FirstUnpoisoned returns the offset of the first byte of b that is not poison, or -1.
func FirstUnpoisoned(b []byte) int {
	if holds(b, poison) {
		return -1
	}
	return firstDifference(b, poison)
}

// A vector is one head's values for one token.
type vector struct{ layer, kv, token, head, offset int }

func (l *Layout) vectors(r Request) iter.Seq[vector] {
	return func(yield func(vector) bool) {
		for layer := range l.layers {
			for kv := range l.kvs {
				base := layer*l.layerStride + kv*l.kvStride
				for token := r.SkipTokens; token < r.Tokens; token++ {
					offset := base + l.tokenOffset(r, token)
					for head := range l.heads {
						if !yield(vector{l.firstLayer + layer, kv, token, l.firstHead + head, offset + head*l.headStride}) {
							return
						}
					}
				}
			}
		}
	}
}

func (v vector) series(seed uint64) series {
	place := uint64(v.layer)<<49 ^ uint64(v.kv)<<48 ^ uint64(v.head)<<32 ^ uint64(v.token)
	first := mix(seed*0x9e3779b97f4a7c15 + mix(place+1))
	return series{first: first, step: first*0xd1342543de82ef95 | 1}
}

func (l *Layout) mismatch(arena []byte, v vector, s series) *Mismatch {
	// A writer that is still at work may have put the byte right since it was seen to be wrong.
	i := max(firstDifference(arena[v.offset:][:l.vector], s), 0)
	return &Mismatch{
		Group: l.group, Layer: v.layer, KV: v.kv, Token: v.token, Head: v.head,
		Offset: v.offset + i, Got: arena[v.offset+i], Want: s.at(i),
	}
}
