package nixl_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
	"github.com/kvhaul/kvhaul/plugins/nixl"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
	"github.com/kvhaul/kvhaul/sdk/conformance"
)

var (
	overTCP     = settings{"UCX_TLS": "tcp"}
	ucxSettings = map[string]settings{"defaults": nil, "tcp": overTCP}
	// docs/nixl.md has the reasons.
	ucxCannotKeep = []string{"error-peer-gone", "descriptors", "leaks-dials", "silent-strangers"}
)

func TestRealConformance(t *testing.T) {
	realNIXL(t)
	for name, env := range ucxSettings {
		t.Run(name, func(t *testing.T) {
			if env != nil && !*needNIXL {
				t.Skip("the suite is slow over TCP: run make test-nixl")
			}
			conformance.Test(t, conformance.Plugin{Path: testbin.Build(t, "cmd/kvhaul-plugin-nixl"), Env: env, Waive: ucxCannotKeep})
		})
	}
}

func TestRealPulls(t *testing.T) {
	realNIXL(t)
	for name, env := range ucxSettings {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reader := config(t, 48, env, nil)
			reader.Timeouts.Stall = 15 * time.Second // the status is refreshed at a pace that follows it
			p, c := startProducer(t, config(t, 64, env, nil)), startConsumer(t, reader)
			// The later ones go by prepared lists, and a last block's odd tokens by address.
			for _, tokens := range []int{1, 640, 640, 601} {
				c.pullOK(t, p, tokens)
			}
			detail := c.awaitRoute(t)
			plugin, err := os.FindProcess(p.pluginPID(t))
			require.NoError(t, err)
			ports, err := rig.Ports(plugin)
			require.NoError(t, err)
			if env != nil {
				assert.Contains(t, detail, "reads over tcp/lo (software emulation);")
				assert.NotEmpty(t, ports)
			} else {
				assert.Empty(t, ports, "whoever reaches these can read and write the arena")
			}
		})
	}
}

// freezeInMidRead returns with a pull under way from a producer whose plugin is frozen.
func freezeInMidRead(t *testing.T, c consumer, p producer, tokens int) {
	pid := p.pluginPID(t)
	for range 20 {
		pull := c.offer(t, p, tokens)
		c.start(t, pull)
		nixltest.Eventually(t, "the first bytes", func() bool { return c.layout.Progress(c.Arena(), pull.Request) > 0 })
		freeze(t, pid)
		// What the sockets hold may still arrive, but that is far less than half.
		if c.layout.Progress(c.Arena(), pull.Request) < 0.5 {
			return
		}
		require.NoError(t, syscall.Kill(pid, syscall.SIGCONT))
		c.verify(t, pull, c.event(t))
	}
	t.Fatal("every pull was too quick to catch")
}

func TestRealProducersPluginKilledInMidRead(t *testing.T) {
	realNIXL(t)
	p, c := startProducer(t, config(t, 256, overTCP, nil)), startConsumer(t, config(t, 256, overTCP, nil))
	source := p.pluginPID(t)
	freezeInMidRead(t, c, p, 4096)
	require.NoError(t, syscall.Kill(source, syscall.SIGKILL))
	event := c.event(t)
	pattern.PoisonAll(c.Arena())
	assert.Equal(t, host.CodePeerLost, event.Code, event.Cause)

	p = startProducer(t, config(t, 8, overTCP, nil))
	c.requireUntouched(t)
	c.pullOK(t, p, 100)
}

func TestRealCancelAgainstAFrozenProducer(t *testing.T) {
	realNIXL(t)
	p, c := startProducer(t, config(t, 512, overTCP, nil)), startConsumer(t, config(t, 256, overTCP, nil))
	source, reader := p.pluginPID(t), c.plugin(t).PID
	freezeInMidRead(t, c, p, 4096)
	c.Cancel(pullID)
	event := c.event(t)
	pattern.PoisonAll(c.Arena())
	assert.Equal(t, host.CodeCancelled, event.Code, event.Cause)

	// Thawed, the source answers the reads that it had been asked for.
	require.NoError(t, syscall.Kill(source, syscall.SIGCONT))
	other := startProducer(t, config(t, 8, overTCP, nil))
	c.requireUntouched(t)
	assert.NotEqual(t, reader, c.plugin(t).PID, "only a fence stops NIXL")
	c.pullOK(t, other, 100)
}

func TestRealConnectionResetBetweenPulls(t *testing.T) {
	realNIXL(t)
	p, c := startProducer(t, config(t, 8, nil, nil)), startConsumer(t, config(t, 8, nil, nil))
	source, err := os.FindProcess(p.pluginPID(t))
	require.NoError(t, err)
	reader, err := os.FindProcess(c.plugin(t).PID)
	require.NoError(t, err)
	c.pullOK(t, p, 100)
	lastRead := time.Now()
	if err := rig.Reset(source, reader); err != nil {
		t.Skipf("this test needs TCP connections between the plugins that it can reset: %v", err)
	}
	nixltest.Eventually(t, "the plugin to probe before its next read", func() bool { return time.Since(lastRead) > nixl.QuietTime })
	c.pullOK(t, p, 100)
	assert.Equal(t, reader.Pid, c.plugin(t).PID)
}

func TestRealPeersLeaveNoDescriptors(t *testing.T) {
	realNIXL(t)
	c := startConsumer(t, config(t, 8, overTCP, nil))
	pid := c.plugin(t).PID
	sockets := func() (n int) {
		fds, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		require.NoError(t, err)
		for _, fd := range fds {
			if target, _ := os.Readlink(fd); strings.HasPrefix(target, "socket:") {
				n++
			}
		}
		return n
	}
	// UCX connects each agent to itself in its own time, which is over after the first pull.
	withOnePeer := 0
	for i := range 3 {
		p := startProducer(t, config(t, 8, overTCP, nil))
		c.pullOK(t, p, 100)
		if i == 0 {
			withOnePeer = sockets()
		}
		require.NoError(t, p.Process.Kill())
	}
	nixltest.Eventually(t, "the peers' sockets to close", func() bool { return sockets() < withOnePeer })
	assert.Equal(t, pid, c.plugin(t).PID)
}

func TestRealPluginsRestWhenIdle(t *testing.T) {
	realNIXL(t)
	p, c := startProducer(t, config(t, 8, nil, nil)), startConsumer(t, config(t, 8, nil, nil))
	c.pullOK(t, p, 100)
	// A thread that spins is always runnable, however little of a busy machine it gets.
	for _, pid := range []int{p.pluginPID(t), c.plugin(t).PID} {
		quiet := 0
		nixltest.Eventually(t, "all threads to be asleep, ten times in a row", func() bool {
			if quiet++; strings.Contains(procfs.Threads(pid), "R") {
				quiet = 0
			}
			return quiet == 10
		})
	}
}

func TestRealRequireRDMAWithoutADevice(t *testing.T) {
	realNIXL(t)
	if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) > 0 {
		t.Skip("this machine has an RDMA device")
	}
	_, err := host.Open(t.Context(), config(t, 8, nil, settings{"require_rdma": "true"}))
	require.ErrorContains(t, err, "require_rdma is set")
	require.ErrorContains(t, err, "UCX said")
}
