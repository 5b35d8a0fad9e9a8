package nixl

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
	"github.com/kvhaul/kvhaul/sdk"
)

func TestTheLastConnectionDropsThePeer(t *testing.T) {
	source, reader := open(t, nil, nil), open(t, nil, nil)
	objects, peers := count(t, "objects"), count(t, "peers")
	first, err := reader.Dial(t.Context(), source.Address())
	require.NoError(t, err)
	second, err := reader.Dial(t.Context(), source.Address())
	require.NoError(t, err)
	reader.read(t, first, source, shuffled(1000, 1024))
	require.Greater(t, count(t, "objects"), objects, "lists should have been prepared")

	require.NoError(t, first.Close())
	reader.read(t, second, source, shuffled(8, 1024))
	require.NoError(t, second.Close())
	nixltest.Eventually(t, "the peer to be unloaded", func() bool { return count(t, "objects") == objects && count(t, "peers") == peers })
}

// readWithoutProbing reads as the second of two reads at once does. After a pause, a read would connect again first.
func readWithoutProbing(t *testing.T, c sdk.Conn) error {
	c.(*conn).count(1)
	defer c.(*conn).count(-1)
	return c.Read(t.Context(), onePage)
}

// The double aborts if the old connection's lists are used, where NIXL would
// follow freed pointers.
func TestDialAgainWhileTheLostConnectionIsOpen(t *testing.T) {
	source, reader := open(t, nil, nil), open(t, nil, nil)
	lost, err := reader.Dial(t.Context(), source.Address())
	require.NoError(t, err)
	reader.read(t, lost, source, shuffled(1000, 1024))
	reader.faults.Set(nixltest.Disconnect)
	require.ErrorIs(t, lost.Read(t.Context(), onePage), sdk.ErrPeerGone)
	reader.faults.Set(nixltest.None)

	fresh := reader.dial(t, source)
	require.ErrorIs(t, readWithoutProbing(t, lost), sdk.ErrPeerGone)
	require.NoError(t, lost.Close())
	reader.read(t, fresh, source, shuffled(1000, 1024))
}

func TestDialItself(t *testing.T) {
	s := open(t, nil, nil)
	for range 2 {
		conn, err := s.Dial(t.Context(), s.Address())
		require.NoError(t, err)
		require.NoError(t, conn.Read(t.Context(), sdk.NewPlan(sdk.Segment{Src: 0, Dst: 4096, Len: 4096})))
		require.NoError(t, conn.Close())
	}
	nixltest.RequireSame(t, s.arena[:4096], s.arena[4096:8192])
}

func TestFailedDialsLeaveNothing(t *testing.T) {
	source, reader := open(t, nil, nil), open(t, nil, nil)
	other := open(t, map[string]string{"backend": "other"}, nil)
	arena, peers := bytes.Clone(reader.arena), count(t, "peers")

	damaged := bytes.Clone(source.Address())
	damaged[len(damaged)/2] ^= 1
	newer := bytes.Replace(source.Address(), []byte(`"version":1`), []byte(`"version":2`), 1)
	binary.BigEndian.PutUint32(newer, crc32.ChecksumIEEE(newer[crc32.Size:]))
	for _, address := range [][]byte{nil, newer, []byte("{}"), damaged, source.Address()[:40], other.Address()} {
		_, err := reader.Dial(t.Context(), address)
		require.ErrorIs(t, err, sdk.ErrUnreachable)
	}

	reader.faults.Probes().Set(nixltest.Disconnect)
	_, err := reader.Dial(t.Context(), source.Address())
	require.ErrorIs(t, err, sdk.ErrPeerGone)

	objects := count(t, "objects")
	reader.faults.Probes().Set(nixltest.Late)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err = reader.Dial(ctx, source.Address())
	require.ErrorIs(t, err, context.DeadlineExceeded)
	reader.faults.Probes().Set(nixltest.None)
	nixltest.Eventually(t, "the dial's read to land", func() bool { return count(t, "objects") == objects })

	assert.Equal(t, peers, count(t, "peers"))
	nixltest.RequireSame(t, arena, reader.arena)
}

func TestLibfabricLoadsEachPeerOnce(t *testing.T) {
	libfabric := settings{"backend": "libfabric"}
	source, reader := open(t, libfabric, nil), open(t, libfabric, nil)
	peers := count(t, "peers")
	for range 2 {
		conn, err := reader.Dial(t.Context(), source.Address())
		require.NoError(t, err)
		require.NoError(t, conn.Close())
		assert.Equal(t, peers+1, count(t, "peers"))
	}

	lost := reader.dial(t, source)
	reader.faults.Set(nixltest.Disconnect)
	require.ErrorIs(t, lost.Read(t.Context(), onePage), sdk.ErrPeerGone)
	require.NoError(t, reader.Health(), "the peer may have died, and then is not dialed again")
	_, err := reader.Dial(t.Context(), source.Address())
	require.Error(t, err)
	assert.ErrorContains(t, reader.Health(), "under the same name")
}

func TestLibfabricAsksForARestartWhenItsSlotsAreUsedUp(t *testing.T) {
	s := open(t, settings{"backend": "libfabric"}, nil)
	for i := range libfabricAgents - 1 {
		require.NoError(t, s.checkCanLoad(fmt.Sprint(i)))
		s.loaded[fmt.Sprint(i)] = true
	}
	_, err := s.Dial(t.Context(), s.Address())
	require.Error(t, err)
	assert.ErrorContains(t, s.Health(), "256 slots")
}

func TestFailedLoadsAreBounded(t *testing.T) {
	s := open(t, nil, nil)
	dead, err := address{Agent: "dead", Backend: backendUCX, Regions: s.self.Regions}.marshal()
	require.NoError(t, err)
	for range maxFailedLoads {
		require.NoError(t, s.Health())
		_, err := s.Dial(t.Context(), dead)
		require.Error(t, err)
	}
	assert.ErrorContains(t, s.Health(), "256 dials have failed")
}
