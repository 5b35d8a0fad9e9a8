package stream

import (
	"bytes"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
	"github.com/kvhaul/kvhaul/sdk"
)

// endpointsUsed holds as many streams as reads may, and counts them by the peer's IP address.
func endpointsUsed(t *testing.T, c *conn) map[string]int {
	used := map[string]int{}
	for range c.Streams {
		s, err := c.acquire(t.Context())
		require.NoError(t, err)
		defer c.release(s)
		used[s.RemoteAddr().(*net.TCPAddr).IP.String()]++
	}
	return used
}

func TestStreamsAreSpreadOverTheInterfacesThatAnswer(t *testing.T) {
	producer := start(t, 4096, map[string]string{"interfaces": "lo,127.0.0.2"})
	consumer := start(t, 4096, map[string]string{"streams": "4"})
	c := transporttest.Connect(t, consumer, producer.Address()).(*conn)
	require.Eventually(t, func() bool {
		return maps.Equal(map[string]int{"127.0.0.1": 2, "127.0.0.2": 2}, endpointsUsed(t, c))
	}, transporttest.WaitLimit, transporttest.Tick)

	require.NoError(t, producer.servers[0].Close())
	c = transporttest.Connect(t, consumer, producer.Address()).(*conn)
	require.Equal(t, map[string]int{"127.0.0.2": 4}, endpointsUsed(t, c))
	for range c.Streams {
		s, _ := c.takeIdle(false)
		require.NotNil(t, s, "a read would dial the address that is down")
		defer c.release(s)
	}
}

// Each stream ends after some bytes, which is in the middle of a segment, of a batch or of nothing.
func TestAReadGoesOnWhereItsStreamEnded(t *testing.T) {
	const size = 2 << 20
	for name, end := range map[string]func(*net.TCPConn){
		"FIN":     func(*net.TCPConn) {},
		"RST":     func(c *net.TCPConn) { _ = c.SetLinger(0) },
		"silence": func(c *net.TCPConn) { _, _ = io.Copy(io.Discard, c) },
	} {
		t.Run(name, func(t *testing.T) {
			producer, consumer := start(t, size, nil), start(t, size, map[string]string{"streams": "1"})
			var streams atomic.Int32
			c := transporttest.Connect(t, consumer, fake(t, func(c net.Conn) {
				defer end(c.(*socket).Conn.(*net.TCPConn))
				streams.Add(1)
				asked, err := readRequest(c, producer.regions)
				if asked.zeros > 0 { // a replacement is tested first
					_, _ = c.Write(appendMessage(nil, kindData, zeros[:asked.zeros]))
					asked, err = readRequest(c, producer.regions)
				}
				if err != nil {
					return
				}
				answer := appendHeader(nil, kindData, asked.plan.Bytes())
				for s := range asked.plan.Segments() {
					answer = append(answer, producer.arena()[s.Src:][:s.Len]...)
				}
				_, _ = io.CopyN(c, bytes.NewReader(answer), 700_001)
			}))
			r := rand.New(rand.NewPCG(5, 6))
			for _, longest := range []int{200, 10_000} {
				transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), transporttest.Scattered(r, size, longest)...)
			}
			assert.Greater(t, streams.Load(), int32(4))
		})
	}
}

// The first stream would need hours for its read, but is never silent.
func TestAStreamThatLagsIsGivenUpForOneThatAnotherReadIsDoneWith(t *testing.T) {
	const size = 1 << 20
	producer, consumer := start(t, size, nil), start(t, 2*size, map[string]string{"streams": "2"})
	var isTaken atomic.Bool
	trickling := make(chan struct{})
	c := transporttest.Connect(t, consumer, fake(t, func(c net.Conn) {
		for {
			asked, err := readRequest(c, producer.regions)
			if err != nil {
				return
			}
			answer := appendHeader(nil, kindData, asked.plan.Bytes())
			for s := range asked.plan.Segments() {
				answer = append(answer, producer.arena()[s.Src:][:s.Len]...)
			}
			if !isTaken.Swap(true) {
				for close(trickling); err == nil; answer = answer[1:] {
					_, err = c.Write(answer[:1])
					time.Sleep(10 * time.Millisecond)
				}
				return
			}
			_, _ = c.Write(answer)
		}
	}))

	ended := make(chan error, 1)
	go func() { ended <- c.Read(t.Context(), sdk.NewPlan(sdk.Segment{Len: size})) }()
	<-trickling
	require.Eventually(t, func() bool {
		return assert.NoError(t, c.Read(t.Context(), sdk.NewPlan(sdk.Segment{Dst: size, Len: size}))) && len(ended) > 0
	}, transporttest.WaitLimit, transporttest.Tick)
	require.NoError(t, <-ended)
	assert.True(t, bytes.Equal(producer.arena(), consumer.arena()[:size]))
}

func TestAnIdleStreamGivesWayAndIsDialedAgain(t *testing.T) {
	producer, consumer := start(t, 4096, nil), start(t, 4096, nil)
	c := transporttest.Connect(t, consumer, producer.Address())
	transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), sdk.Segment{Len: 100})

	// A full pool closes its oldest stream for each one that is added.
	before := transporttest.Descriptors(t)
	require.Eventually(t, func() bool {
		for range producer.pool.Limit()/2 + 1 {
			producer.pool.Idle(io.NopCloser(nil), true)
		}
		return transporttest.Descriptors(t) < before
	}, transporttest.WaitLimit, transporttest.Tick)

	transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), sdk.Segment{Src: 200, Len: 100})
}
