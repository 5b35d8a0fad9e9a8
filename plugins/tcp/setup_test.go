package tcp

import (
	"bytes"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/sdk"
)

const (
	waitTimeout = time.Minute
	tick        = 5 * time.Millisecond
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// start opens a transport on an arena of random bytes.
func start(t testing.TB, size int, options map[string]string) *transport {
	t.Helper()
	a, err := arena.New(size)
	require.NoError(t, err)
	t.Cleanup(func() { a.Close() })
	_, _ = rand.NewChaCha8([32]byte{0: byte(a.File.Fd())}).Read(a.Data)
	opened, err := open(t.Context(), sdk.Env{
		Regions: []sdk.Region{{Kind: sdk.HostMemory, Data: a.Data, File: a.File}},
		Options: sdk.NewOptions(options), BindHost: "127.0.0.1", AdvertiseHost: "127.0.0.1",
	})
	require.NoError(t, err)
	t.Cleanup(func() { opened.Close() })
	return opened.(*transport)
}

func connect(t testing.TB, from *transport, address []byte) sdk.Conn {
	t.Helper()
	c, err := from.Dial(t.Context(), address)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// scattered returns segments of up to longest bytes, at any alignment and with gaps between them.
func scattered(r *rand.Rand, size, longest int) (segments []sdk.Segment) {
	for dst := r.IntN(100); dst+longest < size; {
		s := sdk.Segment{Src: r.IntN(size - longest), Dst: dst, Len: 1 + r.IntN(longest)}
		segments = append(segments, s)
		dst += s.Len + r.IntN(2)*r.IntN(100)
	}
	return segments
}

// requireRead reads segments, and checks every byte of the consumer's arena.
func requireRead(t testing.TB, c sdk.Conn, consumer, producer *transport, segments ...sdk.Segment) {
	t.Helper()
	want := bytes.Clone(consumer.regions[0].Data)
	for _, s := range segments {
		copy(want[s.Dst:s.Dst+s.Len], producer.regions[0].Data[s.Src:])
	}
	require.NoError(t, c.Read(t.Context(), sdk.NewPlan(segments...)))
	require.True(t, bytes.Equal(want, consumer.regions[0].Data), "the arena does not hold what the plan says")
}

func descriptors(t testing.TB) int {
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(open)
}
