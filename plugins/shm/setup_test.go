package shm

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func BenchmarkRead(b *testing.B)      { transporttest.BenchmarkRead(b, Plugin(), sliceBytes) }
func BenchmarkSmallRead(b *testing.B) { transporttest.BenchmarkSmallRead(b, Plugin()) }

func start(t testing.TB, size int, options map[string]string) *transport {
	return transporttest.Open(t, Plugin(), size, options).Transport.(*transport)
}

func (t *transport) arena() []byte { return t.regions[0].Data }
