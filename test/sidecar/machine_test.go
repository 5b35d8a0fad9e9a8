package sidecar

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

// withMachines is [testkit.Isolated] for a test that calls newMachine, which returns at once on
// false. Each of needs is a shell command that must work, such as one that adds a kind of qdisc to lo.
func withMachines(t *testing.T, needs ...string) bool {
	program(t)
	all := append([]string{"nsenter --version", "ip link add one type veth peer name two", "mount --bind /etc/hosts /etc/hosts"}, needs...)
	return testkit.Isolated(t, []string{"sh", "-ec", strings.Join(all, "; ")})
}

// A machine has a network stack and an /etc/hosts of its own, and shares all other files.
// It begins with loopback only.
type machine struct {
	t          testing.TB
	pid, hosts string
}

func newMachine(t testing.TB) *machine {
	holder := exec.Command("cat")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Unshareflags: syscall.CLONE_NEWNS}
	stdin, err := holder.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, holder.Start())
	t.Cleanup(func() {
		stdin.Close()
		assert.NoError(t, holder.Wait())
	})
	m := &machine{t: t, pid: strconv.Itoa(holder.Process.Pid), hosts: filepath.Join(t.TempDir(), "hosts")}
	m.setHosts()
	m.sh("ip link set lo up; mount --bind '%s' /etc/hosts", m.hosts)
	return m
}

// join makes link n between two machines. On both it is the interface ethN, with the address
// 10.0.N.1 on a and 10.0.N.2 on b.
func join(a, b *machine, n int) {
	a.sh("ip link add eth%[1]d type veth peer name eth%[1]d netns %[2]s", n, b.pid)
	for i, m := range []*machine{a, b} {
		m.sh("ip address add 10.0.%[1]d.%[2]d/24 dev eth%[1]d; ip link set eth%[1]d up", n, i+1)
	}
}

// enter is the command under which a program runs on the machine.
func (m *machine) enter() []string { return []string{"nsenter", "--target", m.pid, "--net", "--mount"} }

// sh runs shell commands on the machine, such as ip, tc and nft, and returns their output.
// All must succeed.
func (m *machine) sh(format string, args ...any) string {
	m.t.Helper()
	script := fmt.Sprintf(format, args...)
	line := append(m.enter(), "sh", "-ec", script)
	out, err := exec.CommandContext(m.t.Context(), line[0], line[1:]...).CombinedOutput()
	require.NoError(m.t, err, "%s: %s", script, out)
	return string(out)
}

// setHosts replaces the machine's /etc/hosts with localhost and these lines.
// A Go program that is running may take 5 s to notice.
func (m *machine) setHosts(lines ...string) {
	require.NoError(m.t, os.WriteFile(m.hosts, []byte("127.0.0.1 localhost\n"+strings.Join(lines, "\n")+"\n"), 0o644))
}

// within calls f on a thread whose new sockets are the machine's.
func (m *machine) within(f func()) {
	m.t.Helper()
	stack, err := os.Open("/proc/" + m.pid + "/ns/net")
	require.NoError(m.t, err)
	defer stack.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		if err = unix.Setns(int(stack.Fd()), unix.CLONE_NEWNET); err == nil {
			f()
		}
	}()
	<-done
	require.NoError(m.t, err)
}

// configure writes the config of a sidecar that runs on the machine and has the shared secret.
func (m *machine) configure(settings object) *node {
	n := configure(m.t, settings).withSecret(secret)
	n.wrapper = append(m.enter(), "env", "--chdir", n.files.Dir)
	return n
}

// withDescriptors limits the open files of the sidecar and of each of its plugins.
func (n *node) withDescriptors(limit int) *node {
	n.wrapper = slices.Concat(n.wrapper, []string{"sh", "-ec", fmt.Sprintf(`ulimit -n %d; exec "$@"`, limit), "sh"})
	return n
}
