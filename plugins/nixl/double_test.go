package nixl

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
	"github.com/kvhaul/kvhaul/sdk"
)

const arenaSize = 1 << 20

// A side is a transport on the double, opened in this process.
type side struct {
	*transport
	arena  []byte
	faults *nixltest.Faults
}

// tryOpen opens a transport on the double, whose arena holds random bytes.
func tryOpen(t *testing.T, options, params map[string]string) (*side, error) {
	t.Helper()
	// Opening writes to the environment, which the plugins of other tests inherit.
	for _, name := range []string{
		"UCX_TLS", "UCX_NET_DEVICES", "UCX_LOG_FILE", "UCX_TCP_CONN_NB",
		"UCX_MEM_EVENTS", "UCX_MM_ERROR_HANDLING", "UCX_PROTO_INFO", "UCX_DEBUG_SIGNO", "UCX_ERROR_SIGNALS",
	} {
		t.Setenv(name, "")
		require.NoError(t, os.Unsetenv(name))
	}
	arena, err := unix.Mmap(-1, 0, arenaSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(arena)) })
	nixltest.Fill(arena)

	s := &side{arena: arena, faults: nixltest.NewFaults(t)}
	allParams := map[string]string{"fault_file": s.faults.Path}
	maps.Copy(allParams, params)
	encoded, err := json.Marshal(allParams)
	require.NoError(t, err)
	all := map[string]string{"library": nixltest.Double(t), "params": string(encoded)}
	maps.Copy(all, options)

	before := count(t, "objects")
	t.Cleanup(func() {
		s.faults.Set(nixltest.None)
		nixltest.Eventually(t, "every C object to be freed", func() bool { return count(t, "objects") == before })
	})
	opened, err := openTransport(t.Context(), sdk.Env{
		Regions:  []sdk.Region{{Kind: sdk.HostMemory, Data: arena}},
		Options:  sdk.NewOptions(all),
		BindHost: "127.0.0.1",
		Logger:   hclog.NewNullLogger(),
	})
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { require.NoError(t, opened.Close()) })
	s.transport = opened.(*transport)
	return s, nil
}

func open(t *testing.T, options, params map[string]string) *side {
	t.Helper()
	s, err := tryOpen(t, options, params)
	require.NoError(t, err)
	return s
}

// dial returns a connection that is closed when the test ends.
func (s *side) dial(t *testing.T, to *side) sdk.Conn {
	t.Helper()
	conn, err := s.Dial(t.Context(), to.Address())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close()) })
	return conn
}

// read reads the segments and checks that they, and nothing else, were written.
func (s *side) read(t *testing.T, conn sdk.Conn, from *side, segments []sdk.Segment) {
	t.Helper()
	nixltest.Fill(s.arena)
	want := append([]byte(nil), s.arena...)
	for _, seg := range segments {
		copy(want[seg.Dst:][:seg.Len], from.arena[seg.Src:])
	}
	require.NoError(t, conn.Read(t.Context(), sdk.NewPlan(segments...)))
	nixltest.RequireSame(t, want, s.arena)
}

// shuffled returns n segments of whole cells, in no order on either side.
func shuffled(n, cell int) []sdk.Segment {
	from, to := rand.Perm(arenaSize/cell), rand.Perm(arenaSize/cell)
	segments := make([]sdk.Segment, n)
	for i := range segments {
		segments[i] = sdk.Segment{Src: from[i] * cell, Dst: to[i] * cell, Len: cell}
	}
	return segments
}

// count asks the double for one of its counters.
func count(t *testing.T, name string) int {
	t.Helper()
	lib, err := purego.Dlopen(nixltest.Double(t), purego.RTLD_NOW)
	require.NoError(t, err)
	fn, err := purego.Dlsym(lib, "double_"+name)
	require.NoError(t, err)
	n, _, _ := purego.SyscallN(fn)
	return int(n)
}
