package e2e

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/rogue"
	"github.com/kvhaul/kvhaul/internal/testkit"
)

func TestAPartitionStallsOnlyThePullsAcrossIt(t *testing.T) {
	t.Parallel()
	if !inOwnNetwork(t) {
		return
	}
	const farSide = "127.0.0.2"
	far, near := open(t, "far", with(func(c *host.Config) { c.Listen = farSide + ":0" })), open(t, "near")
	consumer, director := paused(t, "tcp", briefStall)
	pull := consumer.pull(far.offer()).inMidRead()

	run(t, "nft", "add table ip cut; add chain ip cut in { type filter hook input priority 0; };"+
		"add rule ip cut in ip saddr "+farSide+" drop; add rule ip cut in ip daddr "+farSide+" drop")
	director.Set(rogue.Honest)
	tradeUntil(pull.ended, near, consumer)
	pull.failsAs(host.CodeStalled, "far")

	// Over a link that still seemed open, a new pull would wait for TCP to retransmit.
	testkit.Eventually(t, "the peer has been dropped", func() bool { return len(consumer.Status().Peers) == 1 })
	run(t, "nft", "delete table ip cut")
	works(far, consumer)
}

// outerNetworkVariable names the network namespace that a test was first started in.
const outerNetworkVariable = "E2E_OUTER_NETWORK"

// inOwnNetwork reports whether the test runs in a network namespace that was made for it.
// If not, it runs the test again in one.
func inOwnNetwork(t *testing.T) bool {
	network, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		t.Skip("this kernel has no network namespaces")
	}
	if outer := os.Getenv(outerNetworkVariable); outer != "" {
		require.NotEqual(t, outer, network)
		run(t, "ip", "link", "set", "lo", "up")
		return true
	}

	isolated := func(name string, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), name, args...)
		cmd.Env = append(os.Environ(), outerNetworkVariable+"="+network)
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		if os.Getuid() != 0 {
			cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
			cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
			cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}}
		}
		return cmd
	}
	for _, probe := range [][]string{{"ip", "link", "set", "lo", "up"}, {"nft", "add table ip probe"}} {
		if out, err := isolated(probe[0], probe[1:]...).CombinedOutput(); err != nil {
			t.Skipf("this test needs ip, nft and the right to make a network namespace: %s: %v %s", probe[0], err, out)
		}
	}
	// The programs are built here, where the go command has a network if it wants one.
	configOf(t, "", directed(rogue.New(t, "tcp", rogue.Honest)))
	out, err := isolated(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$").CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return false
}

func run(t *testing.T, name string, args ...string) {
	out, err := exec.CommandContext(t.Context(), name, args...).CombinedOutput()
	require.NoError(t, err, "%s %s: %s", name, strings.Join(args, " "), out)
}
