package stream

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

func TestReadCopiesExactlyThePlan(t *testing.T) {
	for _, zeroCopy := range []string{"true", "false"} {
		t.Run("zero_copy="+zeroCopy, func(t *testing.T) { testRead(t, map[string]string{"zero_copy": zeroCopy}) })
	}
}

func testRead(t *testing.T, options map[string]string) {
	const size = 4 << 20
	producer, consumer := start(t, size, options), start(t, size, nil)
	c := transporttest.Connect(t, consumer, producer.Address())
	r := rand.New(rand.NewPCG(1, 2))
	for _, longest := range []int{200, 2 * packBelow, 5000, 10_000, 2 * batchBytes} {
		transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), transporttest.Scattered(r, size, longest)...)
	}

	// Neighbours on one side only are joined there, so the two sides' batches differ.
	var spread, gathered []sdk.Segment
	for at := 0; at < size/2; at += 512 {
		spread = append(spread, sdk.Segment{Src: at, Dst: 2 * at, Len: 512})
		gathered = append(gathered, sdk.Segment{Src: 2 * at, Dst: at, Len: 512})
	}
	transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), spread...)
	transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), gathered...)
}

func TestOptionsAreChecked(t *testing.T) {
	for _, c := range [][3]string{
		{"streams", "65", "from 1 to 64"},
		{"port", "-1", "from 0 to 65535"},
		{"timeout", "0s", "positive"},
		{"interfaces", "127.0.0.1,nic-that-is-not", "this machine's interfaces (lo"},
		{"interfaces", "::", "wildcard"},
		{"stream", "2", "unknown option"},
	} {
		_, err := overTCP.Open(t.Context(), sdk.Env{Options: sdk.NewOptions(map[string]string{c[0]: c[1]})})
		require.ErrorContains(t, err, c[2])
	}
}

func TestIPv6(t *testing.T) {
	l, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skip("this machine has no IPv6 loopback:", err)
	}
	l.Close()
	producer, consumer := start(t, 4096, map[string]string{"interfaces": "::1"}), start(t, 4096, nil)
	transporttest.RequireRead(t, transporttest.Connect(t, consumer, producer.Address()), consumer.arena(), producer.arena(), sdk.Segment{Src: 5, Len: 100})
}

func TestDialErrors(t *testing.T) {
	producer, consumer := start(t, 4096, nil), start(t, 4096, nil)
	for name, c := range map[string]struct {
		change func(*address)
		want   error
	}{
		"a later version": {func(a *address) { a.Version++ }, sdk.ErrUnreachable},
		"a later network": {func(a *address) { a.Network++ }, sdk.ErrUnreachable},
		"no endpoint":     {func(a *address) { a.Endpoints = nil }, sdk.ErrUnreachable},
		"no port":         {func(a *address) { a.Endpoints = []string{"127.0.0.1"} }, sdk.ErrUnreachable},
		"the wrong key":   {func(a *address) { a.Key = make([]byte, len(a.Key)) }, sdk.ErrPeerGone},
	} {
		changed := transport{address: producer.address}
		c.change(&changed.address)
		_, err := consumer.Dial(t.Context(), changed.Address())
		require.ErrorIs(t, err, c.want, name)
	}
}

func TestADeadPeerIsGone(t *testing.T) {
	producer, consumer := start(t, 4096, nil), start(t, 4096, map[string]string{"streams": "1"})
	c := transporttest.Connect(t, consumer, producer.Address())
	require.NoError(t, producer.Close())
	for range 2 { // on the stream that was open, and on a new one
		require.ErrorIs(t, c.Read(t.Context(), sdk.NewPlan(sdk.Segment{Len: 1})), sdk.ErrPeerGone)
	}
}

func TestARefusalIsExplainedAndWritesNothing(t *testing.T) {
	producer, consumer := start(t, 4096, nil), start(t, 8192, map[string]string{"streams": "1"})
	c := transporttest.Connect(t, consumer, producer.Address())
	before := bytes.Clone(consumer.arena())
	err := c.Read(t.Context(), sdk.NewPlan(sdk.Segment{Src: 1, Len: 4096}))
	require.ErrorContains(t, err, "byte 4097")
	require.NotErrorIs(t, err, sdk.ErrPeerGone)
	require.Equal(t, before, consumer.arena())
	transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), sdk.Segment{Len: 4096})
}

// fake listens as a producer does, and leaves what follows the proof to serve.
func fake(t *testing.T, serve func(net.Conn)) []byte {
	key := gate.NewKey()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	f := &transport{address: address{Version: version, Endpoints: []string{l.Addr().String()}, Key: key[:]}}
	server := gate.ServeFunc(l, f.accept, serve)
	t.Cleanup(func() { server.Close() })
	return f.Address()
}

func TestAReadGetsNoneOfACancelledReadsBytes(t *testing.T) {
	const size = 1000
	producer, consumer := start(t, 4096, nil), start(t, 4096, map[string]string{"streams": "1"})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	returned := make(chan struct{})
	var streams atomic.Int32
	c := transporttest.Connect(t, consumer, fake(t, func(c net.Conn) {
		if streams.Add(1) == 1 {
			// The whole answer comes late, and would pass for the next read's.
			_, err := readRequest(c, producer.regions)
			assert.NoError(t, err)
			cancel()
			<-returned
			_, _ = c.Write(appendMessage(nil, kindData, make([]byte, size)))
		}
		producer.serve(c)
	}))
	err := c.Read(ctx, sdk.NewPlan(sdk.Segment{Len: size}))
	close(returned)
	require.ErrorIs(t, err, context.Canceled)
	transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), sdk.Segment{Src: 2000, Dst: 2000, Len: size})
}

func TestABadAnswerFailsTheRead(t *testing.T) {
	consumer := start(t, 4096, nil)
	for name, c := range map[string]struct {
		answer []byte
		want   error
	}{
		"noise":          {[]byte("HTTP/1.1 400 Bad Request"), errProtocol},
		"too much":       {appendMessage(nil, kindData, make([]byte, 101)), errProtocol},
		"a long refusal": {appendMessage(nil, kindRefusal, []byte(strings.Repeat("x", maxRefusal+1))), errProtocol},
		"no data":        {appendHeader(nil, kindData, 100), sdk.ErrPeerGone},
	} {
		conn := transporttest.Connect(t, consumer, fake(t, func(peer net.Conn) {
			_, _ = readRequest(peer, consumer.regions)
			_, _ = peer.Write(c.answer)
		}))
		require.ErrorIs(t, conn.Read(t.Context(), sdk.NewPlan(sdk.Segment{Len: 100})), c.want, name)
	}
}

func TestDialGivesUpOnASilentPeer(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		c, err := l.Accept()
		cancel()
		if assert.NoError(t, err) {
			_, _ = io.Copy(io.Discard, c)
			c.Close()
		}
	}()
	consumer := start(t, 4096, nil)
	silent := transport{address: consumer.address}
	silent.address.Endpoints = []string{l.Addr().String()}
	_, err = consumer.Dial(ctx, silent.Address())
	require.ErrorIs(t, err, context.Canceled)
}

func TestScatterAndItsPortableTwinAgree(t *testing.T) {
	packed := start(t, 1<<20, nil).arena()
	want := make([]byte, len(packed))
	got := [2][]byte{make([]byte, len(packed)), make([]byte, len(packed))}
	var pieces [2][][]byte
	taken, r := 0, rand.New(rand.NewPCG(3, 4))
	for at := 0; at+1024 < len(packed); at += 1024 {
		from, n := at+32*r.IntN(3), 32*(1+r.IntN(20))
		taken += copy(want[from:from+n], packed[taken:])
		for i := range got {
			pieces[i] = append(pieces[i], got[i][from:from+n])
		}
	}
	scatter(pieces[0], packed[:taken])
	scatterPortably(pieces[1], packed[:taken])
	require.True(t, bytes.Equal(want, got[0]) && bytes.Equal(want, got[1]))
}
