// Package transporttest runs a transport in the test's own process, for the tests of our plugins.
package transporttest

import (
	"bytes"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/sdk"
)

// These are for require.Eventually. The limit has room for a busy machine.
const (
	WaitLimit = time.Minute
	Tick      = 5 * time.Millisecond
)

// A Side is an open transport and its arena.
type Side struct {
	sdk.Transport
	Arena []byte
}

// Open opens a transport on an arena of random bytes, until the end of the test.
func Open(t testing.TB, p sdk.Plugin, size int, options map[string]string) Side {
	t.Helper()
	a, err := arena.New(size)
	require.NoError(t, err)
	t.Cleanup(func() { a.Close() })
	_, _ = rand.NewChaCha8([32]byte{0: byte(a.File.Fd())}).Read(a.Data)
	opened, err := p.Open(t.Context(), sdk.Env{
		Regions: []sdk.Region{{Kind: sdk.HostMemory, Data: a.Data, File: a.File}},
		Options: sdk.NewOptions(options), BindHost: "127.0.0.1", AdvertiseHost: "127.0.0.1",
	})
	require.NoError(t, err)
	t.Cleanup(func() { opened.Close() })
	return Side{opened, a.Data}
}

// Connect dials an address, and closes the connection at the end of the test.
func Connect(t testing.TB, from sdk.Transport, address []byte) sdk.Conn {
	t.Helper()
	c, err := from.Dial(t.Context(), address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// Scattered returns segments of up to longest bytes, at any alignment and with gaps between them.
func Scattered(r *rand.Rand, size, longest int) (segments []sdk.Segment) {
	for dst := r.IntN(100); dst+longest < size; {
		s := sdk.Segment{Src: r.IntN(size - longest), Dst: dst, Len: 1 + r.IntN(longest)}
		segments = append(segments, s)
		dst += s.Len + r.IntN(2)*r.IntN(100)
	}
	return segments
}

// RequireRead reads segments, and checks every byte of the consumer's arena.
func RequireRead(t testing.TB, c sdk.Conn, consumer, producer []byte, segments ...sdk.Segment) {
	t.Helper()
	want := bytes.Clone(consumer)
	for _, s := range segments {
		copy(want[s.Dst:s.Dst+s.Len], producer[s.Src:])
	}
	require.NoError(t, c.Read(t.Context(), sdk.NewPlan(segments...)))
	require.True(t, bytes.Equal(want, consumer), "the arena does not hold what the plan says")
}

// Descriptors counts the files that this process has open.
func Descriptors(t testing.TB) int {
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(open)
}
