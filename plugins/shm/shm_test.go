package shm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

func TestReadCopiesExactlyThePlan(t *testing.T) {
	for _, nonTemporal := range []string{"true", "false"} {
		t.Run("non_temporal="+nonTemporal, func(t *testing.T) {
			const size = 2 << 20
			producer, consumer := start(t, size, nil), start(t, size, map[string]string{"non_temporal": nonTemporal})
			require.Equal(t, canStream && nonTemporal == "true", consumer.NonTemporal)
			c := transporttest.Connect(t, consumer, producer.Address())
			r := rand.New(rand.NewPCG(1, 2))
			for _, longest := range []int{70, 600, 5000, 200_000} {
				transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), transporttest.Scattered(r, size, longest)...)
			}
		})
	}
}

func TestStreamAtEveryAlignment(t *testing.T) {
	src := make([]byte, 512)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for offset := range 130 {
		for n := range 330 {
			got, want := make([]byte, 512), make([]byte, 512)
			copy(want[offset:offset+n], src[7:])
			require.NoError(t, copyPlan(got, src, sdk.NewPlan(sdk.Segment{Src: 7, Dst: offset, Len: n}), canStream))
			if !bytes.Equal(want, got) {
				t.Fatalf("%d bytes at offset %d came out wrong", n, offset)
			}
		}
	}
}

func TestOptionsAreChecked(t *testing.T) {
	for name, value := range map[string]string{"threads": "0", "non_temporal": "maybe", "thread": "2"} {
		_, err := open(t.Context(), sdk.Env{Options: sdk.NewOptions(map[string]string{name: value})})
		require.ErrorContains(t, err, name)
	}
	require.Equal(t, 3, start(t, 4096, map[string]string{"threads": "3"}).Limits().Parallel)
}

func TestDialTellsElsewhereFromGone(t *testing.T) {
	producer, consumer := start(t, 4096, nil), start(t, 4096, nil)
	for name, c := range map[string]struct {
		change func(*address)
		want   error
	}{
		"another machine":         {func(a *address) { a.Boot = "other" }, sdk.ErrUnreachable},
		"another namespace":       {func(a *address) { a.Netns = "net:[1]" }, sdk.ErrUnreachable},
		"a later version":         {func(a *address) { a.Version++ }, sdk.ErrUnreachable},
		"a short key":             {func(a *address) { a.Key = a.Key[1:] }, sdk.ErrUnreachable},
		"not one of our sockets":  {func(a *address) { a.Socket = filepath.Join(t.TempDir(), "socket") }, sdk.ErrUnreachable},
		"refused next door":       {func(a *address) { a.Socket += "x" }, sdk.ErrPeerGone},
		"refused who knows where": {func(a *address) { a.Socket, a.location = a.Socket+"x", location{} }, sdk.ErrPeerGone},
		"the wrong key":           {func(a *address) { a.Key = make([]byte, len(a.Key)) }, sdk.ErrPeerGone},
	} {
		t.Run(name, func(t *testing.T) {
			changed := transport{address: producer.address}
			c.change(&changed.address)
			_, err := consumer.Dial(t.Context(), changed.Address())
			require.ErrorIs(t, err, c.want)
		})
	}
}

func mappedArenas(t *testing.T) int {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return bytes.Count(maps, []byte("memfd:kvhaul-arena"))
}

func TestADeadPeersArenaIsLetGoBeforeClose(t *testing.T) {
	producer, consumer := start(t, 8<<20, nil), start(t, 8<<20, nil)
	before := mappedArenas(t)
	c := transporttest.Connect(t, consumer, producer.Address())
	require.Equal(t, before+1, mappedArenas(t))

	// Reads are under way when the peer goes, and must end in an error and not in a fault.
	failed := make(chan error)
	go func() {
		var err error
		for deadline := time.Now().Add(transporttest.WaitLimit); err == nil && time.Now().Before(deadline); {
			err = c.Read(t.Context(), sdk.NewPlan(sdk.Segment{Len: 8 << 20}))
		}
		failed <- err
	}()
	require.NoError(t, producer.Close())
	require.ErrorIs(t, <-failed, sdk.ErrPeerGone)
	require.Equal(t, before, mappedArenas(t))
}

func TestConnectionsLeaveNothingBehind(t *testing.T) {
	producer, consumer := start(t, 4096, nil), start(t, 4096, nil)
	files, arenas := transporttest.Descriptors(t), mappedArenas(t)
	for range 50 {
		c, err := consumer.Dial(t.Context(), producer.Address())
		require.NoError(t, err)
		require.NoError(t, c.Close())
	}
	require.Equal(t, arenas, mappedArenas(t))
	require.Eventually(t, func() bool { return transporttest.Descriptors(t) <= files }, transporttest.WaitLimit, transporttest.Tick)
}

func TestAPlanBeyondTheGrantIsAnError(t *testing.T) {
	producer, consumer := start(t, 4096, nil), start(t, 8192, nil)
	err := transporttest.Connect(t, consumer, producer.Address()).Read(t.Context(), sdk.NewPlan(sdk.Segment{Src: 1, Len: 4096}))
	require.ErrorContains(t, err, "byte 4097 of a peer's arena of 4096")
}

func TestAStrangerGetsNoDescriptor(t *testing.T) {
	c, err := net.Dial("unix", start(t, 4096, nil).address.Socket)
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, c.SetDeadline(time.Now().Add(transporttest.WaitLimit)))
	require.ErrorIs(t, gate.NewKey().Answer(c), gate.ErrWrongKey)
	_, err = receiveGrant(c.(*net.UnixConn))
	require.ErrorIs(t, err, io.EOF)
}

func TestNoiseAfterTheGrantEndsTheConnection(t *testing.T) {
	c := transporttest.Connect(t, start(t, 4096, nil), start(t, 4096, nil).Address())
	_, err := c.(*conn).socket.Write([]byte("noise"))
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		return errors.Is(c.Read(t.Context(), sdk.NewPlan(sdk.Segment{Len: 1})), sdk.ErrPeerGone)
	}, transporttest.WaitLimit, transporttest.Tick)
}

// fake listens as a producer does, and leaves what follows the proof to serve.
func fake(t *testing.T, serve func(*net.UnixConn)) []byte {
	key := gate.NewKey()
	f := transport{address: address{Version: version, Socket: fmt.Sprint(socketPrefix, rand.Uint64()), Key: key[:]}}
	l, err := net.Listen("unix", f.address.Socket)
	require.NoError(t, err)
	server := gate.Serve(l, key, func(c net.Conn) { serve(c.(*net.UnixConn)) })
	t.Cleanup(func() { server.Close() })
	return f.Address()
}

func TestDialGivesUpOnASilentPeer(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := start(t, 4096, nil).Dial(ctx, fake(t, func(c *net.UnixConn) {
		cancel()
		awaitEnd(c)
	}))
	require.ErrorIs(t, err, context.Canceled)
}

func TestAFileThatCanShrinkIsRefused(t *testing.T) {
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	file := os.NewFile(uintptr(fd), "unsealed")
	t.Cleanup(func() { file.Close() }) // after the server that sends it
	require.NoError(t, file.Truncate(4096))
	_, err = start(t, 4096, nil).Dial(t.Context(), fake(t, func(c *net.UnixConn) {
		assert.NoError(t, sendGrant(c, []sdk.Region{{File: file}}))
	}))
	require.ErrorContains(t, err, "sealed")
}
