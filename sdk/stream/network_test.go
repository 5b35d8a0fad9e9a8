package stream

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
	"github.com/kvhaul/kvhaul/sdk"
)

// pipeNetwork is as unlike a socket as a stream can be. It has no buffer, no descriptor and errors of its own.
type pipeNetwork struct {
	listeners sync.Map     // by address
	count     atomic.Int64 // of those
	breakAt   atomic.Int64 // if above 0, every stream breaks once it has brought the dialer so many bytes
	refusals  atomic.Int64 // how many of the next dials are refused
}

type pipeListener struct {
	address *net.UDPAddr
	conns   chan net.Conn
	closed  chan struct{}
	close   sync.Once
}

func (n *pipeNetwork) plugin(options any) sdk.Plugin {
	return Plugin("pipes", "1", Network{Listen: n.listen, Dial: n.dial, Options: options})
}

func (n *pipeNetwork) listen(string) (net.Listener, error) {
	l := &pipeListener{address: &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(n.count.Add(1))}, conns: make(chan net.Conn), closed: make(chan struct{})}
	n.listeners.Store(l.address.String(), l)
	return l, nil
}

func (n *pipeNetwork) dial(_ context.Context, address string) (net.Conn, error) {
	if n.refusals.Add(-1) >= 0 {
		return nil, errors.New("the backlog is full")
	}
	found, _ := n.listeners.Load(address)
	ours, theirs := net.Pipe()
	select {
	case found.(*pipeListener).conns <- theirs:
		return &brittle{Conn: ours, network: n}, nil
	case <-found.(*pipeListener).closed:
		return nil, errors.New("nobody is there")
	}
}

func (l *pipeListener) Addr() net.Addr { return l.address }

func (l *pipeListener) Close() error {
	l.close.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, errors.New("the listener is no more")
	}
}

type brittle struct {
	net.Conn
	network *pipeNetwork
	read    int64
}

func (c *brittle) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.read += int64(n); c.network.breakAt.Load() > 0 && c.read > c.network.breakAt.Load() {
		return n, context.Canceled
	}
	return n, err
}

func TestAnyStreamCarriesReadsAndMayBreakAgainAndAgain(t *testing.T) {
	const size = 2 << 20
	for _, encrypt := range []bool{false, true} {
		var network pipeNetwork
		options := map[string]string{"encrypt": strconv.FormatBool(encrypt)}
		producer, consumer := transporttest.Open(t, network.plugin(nil), size, options), transporttest.Open(t, network.plugin(nil), size, options)
		c := transporttest.Connect(t, consumer, producer.Address())
		random := rand.New(rand.NewPCG(1, 2))
		for _, breakAt := range []int64{0, 300_000} {
			network.breakAt.Store(breakAt)
			for _, longest := range []int{20, 3000, 200_000} {
				transporttest.RequireRead(t, c, consumer.Arena, producer.Arena, transporttest.Scattered(random, size/2, longest)...)
			}
		}
		require.NoError(t, producer.Close())
		err := c.Read(t.Context(), sdk.NewPlan(sdk.Segment{Len: 1}))
		require.ErrorIs(t, err, sdk.ErrPeerGone)
		require.NotErrorIs(t, err, context.Canceled)
	}
}

func TestADialThatAFullBacklogRefusesIsMadeAgain(t *testing.T) {
	var network pipeNetwork
	producer, consumer := transporttest.Open(t, network.plugin(nil), 4096, nil), transporttest.Open(t, network.plugin(nil), 4096, nil)
	network.refusals.Store(maxFruitless + 1)
	transporttest.RequireRead(t, transporttest.Connect(t, consumer, producer.Address()), consumer.Arena, producer.Arena, sdk.Segment{Len: 100})
}

func TestAPluginsOwnOptionsStandBesideTheCommonOnes(t *testing.T) {
	var own struct {
		Lanes int `option:"lanes"`
	}
	plugin := new(pipeNetwork).plugin(&own)
	opened := transporttest.Open(t, plugin, 4096, map[string]string{"lanes": "3", "streams": "5"})
	require.Equal(t, []int{3, 5}, []int{own.Lanes, opened.Transport.(*transport).Streams})
	_, err := plugin.Open(t.Context(), sdk.Env{Options: sdk.NewOptions(map[string]string{"lane": "3"})})
	require.ErrorContains(t, err, "interfaces, lanes, port")
}
