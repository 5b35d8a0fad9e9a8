package pattern

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

// small has vectors of 42 bytes, so that both the wide loop and its tail run.
var small = Cache{DType: "bfloat16", Layers: 3, KVHeads: 4, HeadSize: 21, Blocks: 5, BlockSize: 4}

func poisoned(t testing.TB, c Cache) (*Layout, []byte) {
	l, err := New(c)
	require.NoError(t, err)
	arena := make([]byte, l.Size())
	PoisonAll(arena)
	return l, arena
}

func TestContentsFollowTheVectorAndNotItsPlace(t *testing.T) {
	whole, from := poisoned(t, small)
	whole.Fill(from, Request{Seed: 1, Blocks: []int{4, 2}, Tokens: 8})

	other := small
	other.BlockSize, other.TPSize, other.TPRank = 8, 8, 5 // holds head 2
	other.Order = []string{"block", "head", "layer", "token", "kv"}
	part, to := poisoned(t, other)
	for layer := range 3 {
		for kv := range 2 {
			for token := range 8 {
				source := (((layer*2+kv)*5+4-token/4*2)*4+token%4)*4 + 2
				target := ((1*3+layer)*8+token)*2 + kv
				copy(to[target*42:][:42], from[source*42:])
			}
		}
	}
	require.NoError(t, part.Verify(to, Request{Seed: 1, Blocks: []int{1}, Tokens: 8}))
	require.Error(t, part.Verify(to, Request{Seed: 2, Blocks: []int{1}, Tokens: 8}))
}

func TestContentsFollowTheGroupAndTheGlobalLayer(t *testing.T) {
	whole, arena := poisoned(t, small)
	r := Request{Seed: 1, Blocks: []int{4, 2}, Tokens: 8}
	whole.Fill(arena, r)
	verify := func(group string, offset int, layers ...int) error {
		c := small
		c.Group, c.Offset, c.LayerRange = group, offset, layers
		stage, err := New(c)
		require.NoError(t, err)
		return stage.Verify(arena, r)
	}

	layer := len(arena) / 3
	require.NoError(t, verify("kv", layer, 1, 3))
	require.Error(t, verify("kv", 0, 1, 3))
	require.Error(t, verify("kv", layer, 0, 2))
	require.ErrorContains(t, verify("vk", layer, 1, 3), "group vk, layer 1,")
	require.NoError(t, verify("vk", len(arena), 3, 3))
}

func TestNoTwoVectorsAreAlike(t *testing.T) {
	l, arena := poisoned(t, small)
	seen := map[string]bool{}
	for seed := range uint64(20) {
		l.Fill(arena, Request{Seed: seed, Blocks: []int{0, 1, 2, 3, 4}, Tokens: 20})
		for i := 0; i < len(arena); i += 42 {
			seen[string(arena[i:][:42])] = true
		}
	}
	require.Len(t, seen, 20*len(arena)/42)
}

func TestEveryCoveredByteIsChecked(t *testing.T) {
	l, arena := poisoned(t, small)
	r := Request{Seed: 9, Blocks: []int{-1, 3, 0}, SkipTokens: 7, Tokens: 9}
	noticed := func(check func([]byte, Request) error) (n int) {
		require.NoError(t, check(arena, r))
		for i := range arena {
			arena[i] ^= 0x10
			if err := check(arena, r); err != nil {
				require.Equal(t, i, err.(*Mismatch).Offset) //nolint:errorlint // never wrapped
				n++
			}
			arena[i] ^= 0x10
		}
		return n
	}

	require.Equal(t, l.Bytes(r), noticed(l.VerifyPoison))
	require.Zero(t, l.Progress(arena, r))
	l.Fill(arena, r)
	require.Equal(t, l.Bytes(r), noticed(l.Verify))
	require.InDelta(t, 1, l.Progress(arena, r), 0)
	require.GreaterOrEqual(t, FirstUnpoisoned(arena), 0)

	l.Poison(arena, r)
	require.Equal(t, bytes.Repeat([]byte{PoisonByte}, len(arena)), arena)
	require.Equal(t, -1, FirstUnpoisoned(arena))

	l.WithPoison(1).Poison(arena, r)
	require.NoError(t, l.WithPoison(1).VerifyPoison(arena, r))
	require.Error(t, l.VerifyPoison(arena, r))
}

func TestBadCachesAreRefused(t *testing.T) {
	for name, spoil := range map[string]func(*Cache){
		"dtype":         func(c *Cache) { c.DType = "bf16" },
		"no layers":     func(c *Cache) { c.Layers = 0 },
		"layer range":   func(c *Cache) { c.LayerRange = []int{2, 4} },
		"uneven ranks":  func(c *Cache) { c.TPSize = 3 },
		"rank":          func(c *Cache) { c.TPRank = 1 },
		"missing axis":  func(c *Cache) { c.Order = []string{"layer", "kv"} },
		"repeated axis": func(c *Cache) { c.Order = []string{"layer", "kv", "kv", "token", "head"} },
	} {
		c := small
		spoil(&c)
		_, err := New(c)
		require.Error(t, err, name)
	}
}

func BenchmarkPattern(b *testing.B) {
	l, arena := poisoned(b, Cache{DType: "bfloat16", Layers: 32, KVHeads: 8, HeadSize: 128, Blocks: 128})
	blocks := make([]int, 128)
	for i := range blocks {
		blocks[i] = i * 37 % 128
	}
	r := l.Whole(blocks)
	l.Fill(arena, r)
	b.Run("fill", func(b *testing.B) {
		b.SetBytes(int64(len(arena)))
		for b.Loop() {
			l.Fill(arena, r)
		}
	})
	b.Run("verify", func(b *testing.B) {
		b.SetBytes(int64(len(arena)))
		for b.Loop() {
			require.NoError(b, l.Verify(arena, r))
		}
	})
}
