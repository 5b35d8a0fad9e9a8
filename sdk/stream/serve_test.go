package stream

import (
	"bufio"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// rawStream returns a connection to producer on which key has been tried.
func rawStream(t *testing.T, producer *transport, key gate.Key) (net.Conn, error) {
	c, err := net.Dial("tcp", producer.address.Endpoints[0])
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(transporttest.WaitLimit)))
	return c, key.Answer(c)
}

// sent returns a proven connection on which message has been sent.
func sent(t *testing.T, producer *transport, message []byte) net.Conn {
	c, err := (&transport{network: producer.network}).handshake(t.Context(), gate.Key(producer.address.Key), producer.address.Endpoints[0])
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(transporttest.WaitLimit)))
	_, err = c.Write(message)
	require.NoError(t, err)
	return c
}

func request(t testing.TB, segments ...sdk.Segment) []byte {
	encoded, err := sdk.NewPlan(segments...).MarshalBinary()
	require.NoError(t, err)
	return appendMessage(nil, kindRead, encoded)
}

func requireEndWithoutData(t *testing.T, c net.Conn) {
	rest, err := io.ReadAll(c)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded, "the stream was left open")
	if len(rest) > 0 {
		require.Equal(t, kindRefusal, kind(rest[3]))
	}
}

func TestAStrangerIsServedNothing(t *testing.T) {
	c, err := rawStream(t, start(t, 4096, nil), gate.NewKey())
	require.ErrorIs(t, err, gate.ErrWrongKey)
	_, _ = c.Write(request(t, sdk.Segment{Len: 100})) // the stream may be closed already
	requireEndWithoutData(t, c)
}

func TestABadRequestEndsTheStream(t *testing.T) {
	const size = 1 << 20
	producer := start(t, size, map[string]string{"timeout": "100ms"})
	good := request(t, sdk.Segment{Len: 100})
	for name, message := range map[string][]byte{
		"noise":            []byte("GET / HTTP/1.1\r\n\r\n"),
		"half a header":    good[:3],
		"half a plan":      good[:len(good)-1],
		"a later version":  slices.Concat(good[:2], []byte{version + 1}, good[3:]),
		"an answer":        appendMessage(nil, kindData, good[headerSize:]),
		"a huge plan":      appendHeader(nil, kindRead, maxRead+1),
		"not a plan":       appendMessage(nil, kindRead, []byte{0xff, 0xff}),
		"nothing":          request(t),
		"beyond the arena": request(t, sdk.Segment{Src: size - 1, Len: 2}),
		"too much":         request(t, slices.Repeat([]sdk.Segment{{Len: size}}, maxData/size+1)...),
	} {
		t.Run(name, func(t *testing.T) { requireEndWithoutData(t, sent(t, producer, message)) })
	}
}

func TestTheFirstRequestMayBeLate(t *testing.T) {
	producer := start(t, 4096, nil)
	message := request(t, sdk.Segment{Len: 100})
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		time.AfterFunc(firstRequestGrace*3/2, func() { _, _ = theirs.Write(message) }) // as on a crowded link
		in := bufio.NewReader(ours)
		require.NoError(t, producer.await(&socket{Conn: ours}, in, true))
		asked, err := readRequest(in, producer.regions)
		require.NoError(t, err)
		require.Equal(t, 100, asked.plan.Bytes())
	})
}

// freeze asks for more than the sockets' buffers hold, and reads only the header.
func freeze(t *testing.T, producer *transport) net.Conn {
	size := len(producer.arena())
	c := sent(t, producer, request(t, slices.Repeat([]sdk.Segment{{Len: size}}, maxData/size)...))
	require.NoError(t, readAnswer(c, maxData))
	return c
}

func TestFrozenReadersHoldUpNobodyAndLeaveNothingWhenTheyDie(t *testing.T) {
	producer, consumer := start(t, 1<<20, map[string]string{"timeout": "1h"}), start(t, 1<<20, nil)
	before := transporttest.Descriptors(t)
	var frozen []io.Closer
	for range maxPipes + 2 {
		frozen = append(frozen, freeze(t, producer))
	}
	c, err := consumer.Dial(t.Context(), producer.Address())
	require.NoError(t, err)
	transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), sdk.Segment{Len: 1 << 20})
	for _, reader := range append(frozen, c) {
		require.NoError(t, reader.Close())
	}
	require.Eventually(t, func() bool { return transporttest.Descriptors(t) <= before }, transporttest.WaitLimit, transporttest.Tick)
}

// The reader takes a MiB in several times the timeout.
func TestASlowReaderIsNotDropped(t *testing.T) {
	const timeout = time.Second
	c := freeze(t, start(t, 1<<20, map[string]string{"timeout": timeout.String()}))
	left := int64(maxData)
	for range 25 {
		time.Sleep(timeout / 10)
		n, err := io.CopyN(io.Discard, c, 32<<10)
		require.NoError(t, err)
		left -= n
	}
	_, err := io.CopyN(io.Discard, c, left)
	require.NoError(t, err)
}

func TestAFrozenReaderIsDropped(t *testing.T) {
	producer := start(t, 1<<20, map[string]string{"timeout": "1s"})
	before := transporttest.Descriptors(t)
	freeze(t, producer)
	require.Eventually(t, func() bool { return transporttest.Descriptors(t) <= before+1 }, transporttest.WaitLimit, transporttest.Tick, "only the reader's end is left")
}
