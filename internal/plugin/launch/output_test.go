package launch

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
)

func TestABannerIsLoggedAndDoesNotFailTheStart(t *testing.T) {
	t.Parallel()
	spec, log := faultySpec(t, faulty.Banner)
	stop(t, start(t, spec))
	require.Contains(t, log.String(), "libwidget 4.2")
	require.NotContains(t, log.String(), "\x1b")
}

func TestOddJSONIsLoggedAsText(t *testing.T) {
	t.Parallel()
	spec, log := faultySpec(t, faulty.OddJSON)
	stop(t, start(t, spec))
	for _, want := range []string{`{"@timestamp":1}`, `{"@message":7}`, "odd level", "odd field"} {
		require.Contains(t, log.String(), want)
	}
}

func TestAFloodOfOutputIsNotKept(t *testing.T) {
	for fault, volume := range map[faulty.Fault]int{faulty.Flood: 1 << 20, faulty.EndlessLine: 16 << 20} {
		t.Run(string(fault), func(t *testing.T) {
			spec, log := faultySpec(t, fault)
			before := liveHeap()
			p := start(t, spec)
			eventually(t, "the flood was not drained", func() bool { return bytesWritten(p.PID()) > volume })
			// While the flood goes on, what is allocated during a collection counts as live.
			require.NoError(t, syscall.Kill(p.PID(), syscall.SIGSTOP))
			eventually(t, "the flood was kept", func() bool { return liveHeap()-before < volume/2+512<<10 })
			stop(t, p)
			require.Less(t, strings.Count(log.String(), "\n"), 500)
			require.Less(t, len(log.String()), 64<<10)
			require.Less(t, len(p.Cause()), 4<<10)
		})
	}
}

func liveHeap() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

func bytesWritten(pid int) (n int) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/io", pid))
	_, rest, _ := strings.Cut(string(text), "wchar:")
	_, _ = fmt.Sscan(rest, &n) // 0 if it cannot be read
	return n
}
