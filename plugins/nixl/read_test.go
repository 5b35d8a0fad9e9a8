package nixl

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
	"github.com/kvhaul/kvhaul/sdk"
)

var onePage = sdk.NewPlan(sdk.Segment{Len: 4096})

// startRead starts to read onePage, and returns once the fault in force has struck.
func (s *side) startRead(ctx context.Context, conn sdk.Conn) <-chan error {
	result := make(chan error, 1)
	go func() { result <- conn.Read(ctx, onePage) }()
	s.faults.AwaitFault()
	return result
}

// makeQuiet makes it seem that the last read was long ago, so that the next one probes first.
func makeQuiet(c sdk.Conn) { c.(*conn).lastRead = time.Time{} }

func TestReadsGoInWindows(t *testing.T) {
	source, reader := open(t, nil, nil), open(t, map[string]string{"window": "16"}, nil)
	conn := reader.dial(t, source)
	var segments []sdk.Segment
	for i := range 100 {
		segments = append(segments, sdk.Segment{Src: 7 * i, Dst: 1000*i + 1, Len: 1 + 3*i})
	}
	count(t, "take_most_spans")
	reader.read(t, conn, source, segments)
	assert.Equal(t, 16, count(t, "take_most_spans"))
}

func TestListsArePreparedOnceTheyPay(t *testing.T) {
	const cell = 1024
	source, reader := open(t, nil, nil), open(t, nil, nil)
	conn := reader.dial(t, source)
	prepared := func(segments []sdk.Segment) bool {
		before := count(t, "prepared_posts")
		reader.read(t, conn, source, segments)
		return count(t, "prepared_posts") > before
	}
	assert.False(t, prepared(shuffled(8, cell)))
	assert.False(t, prepared(shuffled(8, cell)), "two small reads do not pay for a grid")
	prepared(shuffled(1000, cell))
	assert.True(t, prepared(shuffled(8, cell)))

	assert.True(t, prepared([]sdk.Segment{
		{Src: 5 * cell, Dst: 0, Len: 3 * cell},            // several cells
		{Src: arenaSize - cell, Dst: 4 * cell, Len: cell}, // the last one
		{Src: cell, Dst: 6 * cell, Len: cell / 2},         // a part of one
		{Src: cell + 1, Dst: 8 * cell, Len: cell},         // off the grid there
		{Src: cell, Dst: 10*cell + 1, Len: cell},          // and here
		{Src: 0, Dst: 100 * cell, Len: 500 * cell},        // too long to index
	}))

	assert.False(t, prepared(shuffled(8, 384)))
	prepared(shuffled(2700, 384))
	prepared(shuffled(2700, 384))
	assert.True(t, prepared([]sdk.Segment{{Src: 384, Dst: 768, Len: 384}}), "the grid follows the reads")
}

func TestCancelWaitsForWhatIsInFlight(t *testing.T) {
	source, reader := open(t, nil, nil), open(t, nil, nil)
	conn := reader.dial(t, source)
	reader.cancelGrace = time.Hour
	reader.faults.Set(nixltest.Late)
	ctx, cancel := context.WithCancel(t.Context())
	result := reader.startRead(ctx, conn)
	cancel()
	reader.faults.Set(nixltest.None)
	require.NotErrorIs(t, <-result, sdk.ErrNotStopped)
	nixltest.RequireSame(t, source.arena[:4096], reader.arena[:4096])
	reader.read(t, conn, source, shuffled(8, 1024))
}

func TestATransferThatGoesOnIsNotStopped(t *testing.T) {
	for _, fault := range []nixltest.Fault{nixltest.Late, nixltest.FailLate} {
		t.Run(string(fault), func(t *testing.T) {
			source, reader := open(t, nil, nil), open(t, nil, nil)
			conn := reader.dial(t, source)
			reader.faults.Set(fault)
			ctx, cancel := context.WithCancel(t.Context())
			result := reader.startRead(ctx, conn)
			cancel()
			err := <-result
			require.ErrorIs(t, err, sdk.ErrNotStopped)
			require.NotErrorIs(t, err, sdk.ErrPeerGone)

			landed := func() bool { return bytes.Equal(source.arena[:4096], reader.arena[:4096]) }
			require.False(t, landed())
			reader.faults.Set(nixltest.None)
			nixltest.Eventually(t, "the late write", landed)
		})
	}
}

func TestDisconnect(t *testing.T) {
	for name, c := range map[string]struct {
		params  map[string]string
		stopped bool
	}{
		"where UCX copies":     {nil, true},
		"where a device does":  {map[string]string{"route": "zero-copy | rc_mlx5/mlx5_0:1"}, false},
		"on an unknown route":  {map[string]string{"route": ""}, false},
		"with several workers": {map[string]string{"num_workers": "2"}, false},
		"with a thread pool":   {map[string]string{"num_threads": "1"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			source, other, reader := open(t, nil, nil), open(t, nil, nil), open(t, nil, c.params)
			conn, bystander := reader.dial(t, source), reader.dial(t, other)
			reader.faults.Set(nixltest.Disconnect)
			err := conn.Read(t.Context(), onePage)
			require.ErrorIs(t, err, sdk.ErrPeerGone)
			assert.Equal(t, c.stopped, !errors.Is(err, sdk.ErrNotStopped))

			reader.faults.Set(nixltest.None)
			err = readWithoutProbing(t, conn)
			require.ErrorIs(t, err, sdk.ErrPeerGone)
			require.NotErrorIs(t, err, sdk.ErrNotStopped, "nothing was posted")

			makeQuiet(conn)
			require.NoError(t, conn.Read(t.Context(), onePage))
			reader.read(t, bystander, other, shuffled(8, 1024))
		})
	}
}
