package stream

import (
	"context"
	"net"
	"testing"

	"go.uber.org/goleak"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
)

var overTCP = Plugin("tcp", "1", Network{
	Listen: func(address string) (net.Listener, error) { return net.Listen("tcp", address) },
	Dial: func(ctx context.Context, address string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	},
})

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func BenchmarkRead(b *testing.B)      { transporttest.BenchmarkRead(b, overTCP, sliceBytes) }
func BenchmarkSmallRead(b *testing.B) { transporttest.BenchmarkSmallRead(b, overTCP) }

func start(t testing.TB, size int, options map[string]string) *transport {
	return transporttest.Open(t, overTCP, size, options).Transport.(*transport)
}

func (t *transport) arena() []byte { return t.regions[0].Data }
