package launch

import (
	"os"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// waitLimit bounds every wait for something that must happen, on however busy a machine.
const waitLimit = 30 * time.Second

func TestMain(m *testing.M) {
	if os.Getenv(hostVariable) != "" {
		actAsHost()
	}
	goleak.VerifyTestMain(m)
}

// faultySpec returns the spec of a plugin with the given fault, and its log.
func faultySpec(t *testing.T, fault faulty.Fault) (Spec, *testkit.Transcript) {
	program := faulty.New(t, "tcp", fault)
	memory, err := arena.NewSparse(1 << 20)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, memory.Close()) })
	log := &testkit.Transcript{}
	return Spec{
		Name: "faulty", Path: program.Path, Env: program.Env,
		Regions: []*arena.Arena{memory}, BindHost: "127.0.0.1", AdvertiseHost: "127.0.0.1",
		Timeout: waitLimit, Log: safelog.NewLimiter(hclog.New(&hclog.LoggerOptions{Output: log})),
	}, log
}

// start returns a plugin that has answered a ping. It is stopped at the end of the test.
func start(t *testing.T, spec Spec) *Plugin {
	p, err := Start(t.Context(), spec)
	require.NoError(t, err)
	t.Cleanup(func() { stop(t, p) })
	p.Send(&pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: &pluginpb.Ping{Seq: 7}}})
	report, err := p.Recv()
	require.NoError(t, err)
	require.EqualValues(t, 7, report.GetPong().GetSeq())
	return p
}

func stop(t *testing.T, p *Plugin) {
	t.Helper()
	stopped := make(chan error, 1)
	go func() { stopped <- p.Stop() }()
	require.NoError(t, receive(t, stopped))
	require.False(t, procfs.Runs(p.PID()), "the plugin outlived Stop")
}

func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(waitLimit):
		require.FailNow(t, "still waiting after "+waitLimit.String())
		panic("unreachable")
	}
}

var eventually = testkit.Eventually

// leavesNothing checks, when the test ends, that it has left no process or descriptor. That covers
// a socket's folder, which is held open until it is removed. Such a test cannot be parallel.
func leavesNothing(t *testing.T) {
	faulty.New(t, "tcp", faulty.None) // building it may open descriptors for good
	before, err := procfs.UsageOf(os.Getpid())
	require.NoError(t, err)
	t.Cleanup(func() {
		require.Empty(t, procfs.Children(os.Getpid()))
		eventually(t, "a descriptor was left", func() bool {
			after, err := procfs.UsageOf(os.Getpid())
			return err == nil && after.Descriptors <= before.Descriptors
		})
	})
}
