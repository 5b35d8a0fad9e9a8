package nixl_test

import (
	"flag"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
)

// These tests run in the guest of testdata/rdma, whose network they change. The
// producer has the device rxe0 on veth0, and the consumer rxe1 on veth1.

var inGuest = flag.Bool("rdma-guest", false, "run the tests that need the guest of make test-rdma")

const rdmaBlocks = 32

// rdmaConfig returns a host on one device. A block is one piece of 256 KiB, so
// that a read asks for many packets at once.
func rdmaConfig(t *testing.T, device string) host.Config {
	if !*inGuest {
		t.Skip("this test needs Soft-RoCE in a virtual machine: run make test-rdma")
	}
	realNIXL(t)
	// Left to itself UCX reads through a buffer of its own on so slow a device.
	// The kernel would then never write to the arena, and a fence would prove nothing.
	c := config(t, rdmaBlocks, settings{"UCX_ZCOPY_THRESH": "1"}, settings{"require_rdma": "true", "devices": device})
	c.Cache.Order = []string{"block", "layer", "kv", "token", "head"}
	c.Timeouts.Stall = 30 * time.Second // the status is refreshed at a pace that follows it
	return c
}

// rdmaPair returns two hosts that have made a pull.
func rdmaPair(t *testing.T) (producer, consumer) {
	p, c := startProducer(t, rdmaConfig(t, "rxe0:1")), startConsumer(t, rdmaConfig(t, "rxe1:1"))
	c.pullOK(t, p, 16)
	return p, c
}

func tc(t *testing.T, args string) string {
	t.Helper()
	out, err := exec.Command("tc", strings.Fields(args)...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

// startOnASlowLink returns with a pull whose first bytes have landed. Most of a
// megabyte is then queued on the link, and trickles in for half a minute.
func startOnASlowLink(t *testing.T, c consumer, p producer) {
	tc(t, "qdisc replace dev veth0 root tbf rate 200kbit burst 8k limit 64m")
	t.Cleanup(func() { tc(t, "qdisc del dev veth0 root") })
	c.start(t, c.offer(t, p, 256))
	nixltest.Eventually(t, "the first bytes", func() bool { return pattern.FirstUnpoisoned(c.Arena()) >= 0 })
}

// arrived returns how many bytes the consumer's link has received.
func arrived(t *testing.T) int {
	text, err := os.ReadFile("/sys/class/net/veth1/statistics/rx_bytes")
	require.NoError(t, err)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	return n
}

// watchForLateWrites poisons the arena, lets all that is on the wire arrive, and
// reports whether any of it was written.
func watchForLateWrites(t *testing.T, c consumer) (written bool) {
	pattern.PoisonAll(c.Arena())
	before := arrived(t)
	tc(t, "qdisc change dev veth0 root tbf rate 1gbit burst 1m limit 64m")
	nixltest.Eventually(t, "the link to drain", func() bool {
		return strings.Contains(tc(t, "-s qdisc show dev veth0"), "backlog 0b 0p")
	})
	late := arrived(t) - before
	written = pattern.FirstUnpoisoned(c.Arena()) >= 0
	t.Logf("%d bytes arrived afterwards; the arena was written: %t", late, written)
	require.Greater(t, late, 32<<10, "no payload was in flight, so nothing has been shown")
	return written
}

func TestRDMAExactBytes(t *testing.T) {
	p, c := rdmaPair(t)
	before, bytes := arrived(t), 0
	for _, tokens := range []int{1, 256, 256, 201} {
		bytes += c.pullOK(t, p, tokens).Bytes
	}
	assert.Greater(t, arrived(t)-before, bytes, "the payload should have crossed the link")
	detail := c.awaitRoute(t)
	t.Log(detail)
	assert.Regexp(t, `^UCX reads over rc_verbs/rxe1:1 \([^)]*zero-copy\);`, detail)
}

func TestRDMAProducerKilledInMidRead(t *testing.T) {
	p, c := rdmaPair(t)
	startOnASlowLink(t, c, p)
	require.NoError(t, syscall.Kill(p.pluginPID(t), syscall.SIGKILL))
	require.NoError(t, p.Process.Kill())
	event := c.event(t)
	assert.Equal(t, host.CodePeerLost, event.Code, event.Cause)
	assert.False(t, watchForLateWrites(t, c))

	c.pullOK(t, startProducer(t, rdmaConfig(t, "rxe0:1")), 256)
}

func TestRDMANoWriteAfterAFencedPull(t *testing.T) {
	p, c := rdmaPair(t)
	reader := c.plugin(t).PID
	startOnASlowLink(t, c, p)
	c.Cancel(pullID)
	event := c.event(t)
	assert.Equal(t, host.CodeCancelled, event.Code, event.Cause)
	assert.False(t, watchForLateWrites(t, c))

	assert.NotEqual(t, reader, c.plugin(t).PID, "the plugin should have been fenced")
	c.pullOK(t, p, 256)
}

// The control for the two above. The plugin is only frozen, so none of its code
// runs, and the device must be seen to write all the same.
func TestRDMAControlAFrozenPluginIsWrittenTo(t *testing.T) {
	p, c := rdmaPair(t)
	reader := c.plugin(t).PID
	startOnASlowLink(t, c, p)
	freeze(t, reader)
	assert.True(t, watchForLateWrites(t, c))

	c.Cancel(pullID)
	c.event(t)
}
