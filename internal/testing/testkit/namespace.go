package testkit

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// outerVariable gives a test that runs again the pid and the namespaces of the one that started it.
const outerVariable = "KVHAUL_TEST_OUTER"

// Isolated reports whether the test runs in network and mount namespaces that were made for it.
// If not, it runs the test again in new ones and passes on the verdict. The test is skipped unless
// each probe, a command line, works in such namespaces.
//
// Build programs before the call, where the go command has a network if it wants one.
func Isolated(t *testing.T, probes ...[]string) bool {
	own, err := namespaces()
	if err != nil {
		t.Skip("this test needs namespaces: ", err)
	}
	loopbackUp := []string{"ip", "link", "set", "lo", "up"}
	if outer := os.Getenv(outerVariable); outer != "" {
		require.NoError(t, checkApart(outer, own))
		Run(t, loopbackUp...)
		return true
	}

	newUser := true
	isolated := func(line ...string) ([]byte, error) {
		cmd := exec.CommandContext(t.Context(), line[0], line[1:]...)
		cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%d %s", outerVariable, os.Getpid(), strings.Join(own, " ")))
		// When Go unshares the mounts it also makes them private, which it does not for a clone.
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Unshareflags: syscall.CLONE_NEWNS}
		if newUser {
			cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
			cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
			cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}}
		}
		return cmd.CombinedOutput()
	}
	if _, err := isolated(loopbackUp...); err != nil && os.Getuid() == 0 {
		newUser = false // root can do without a user namespace
	}
	for _, probe := range append([][]string{loopbackUp}, probes...) {
		if out, err := isolated(probe...); err != nil {
			t.Skipf("this test needs to run %q in namespaces of its own: %v %s", probe, err, out)
		}
	}
	out, err := isolated(os.Args[0], "-test.v", "-test.timeout=5m", "-test.run=^"+t.Name()+"$")
	require.NoError(t, err, "%s", out)
	if strings.Contains(string(out), "--- SKIP: "+t.Name()+" ") {
		t.Skipf("%s", out)
	}
	require.Contains(t, string(out), "--- PASS: "+t.Name()+" ")
	t.Logf("%s", out) // or a subtest's skip would go unseen
	return false
}

func namespaces() (names []string, err error) {
	for _, kind := range []string{"net", "mnt"} {
		name, err := os.Readlink("/proc/self/ns/" + kind)
		if err != nil {
			return nil, err
		}
		names = append(names, name)
	}
	return names, nil
}

// checkApart keeps a stray variable from letting a test change the machine's own network or mounts.
func checkApart(outer string, own []string) error {
	fields := strings.Fields(outer)
	if len(fields) != 1+len(own) || fields[0] != strconv.Itoa(os.Getppid()) {
		return fmt.Errorf("%s was not set by the test that started this one: unset it", outerVariable)
	}
	for _, name := range own {
		if slices.Contains(fields, name) {
			return fmt.Errorf("this test shares %s with the one that started it", name)
		}
	}
	return nil
}

// Run runs a command line, which must succeed.
func Run(t testing.TB, line ...string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), line[0], line[1:]...).CombinedOutput()
	require.NoError(t, err, "%s: %s", line, out)
}
