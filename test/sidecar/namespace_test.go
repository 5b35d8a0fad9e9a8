package sidecar

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

// secondMachine makes a network namespace at 192.0.2.2, joined to this one at 192.0.2.1.
// It returns the command under which a program runs there.
func secondMachine(t *testing.T) []string {
	holder := exec.Command("cat")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	stdin, err := holder.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, holder.Start())
	t.Cleanup(func() {
		stdin.Close()
		assert.NoError(t, holder.Wait())
	})
	pid := strconv.Itoa(holder.Process.Pid)
	there := []string{"nsenter", "--target", pid, "--net"}
	testkit.Run(t, "sh", "-ec", "ip link add near0 type veth peer name far0 netns "+pid+"; ip address add 192.0.2.1/24 dev near0; ip link set near0 up")
	testkit.Run(t, append(there, "sh", "-ec", "ip address add 192.0.2.2/24 dev far0; ip link set far0 up; ip link set lo up")...)
	return there
}

func TestTwoMachines(t *testing.T) {
	t.Parallel()
	program(t)
	if !testkit.Isolated(t, []string{"nsenter", "--version"}, strings.Fields("ip link add near0 type veth peer name far0")) {
		return
	}
	far := configure(t, object{"listen": "0.0.0.0:5600", "advertise": "192.0.2.2"}).withSecret(secret)
	far.wrapper = secondMachine(t)
	far.start()
	near := configure(t, object{"listen": "192.0.2.1:5600", "allowed_networks": []string{"192.0.2.0/24"}}).withSecret(secret).start()

	t.Run("shm gives way to tcp", func(t *testing.T) {
		assert.Equal(t, "tcp", move(far, near, "r"))
		peers := near.status().Peers
		require.Len(t, peers, 1)
		assert.Equal(t, []string{"192.0.2.2:5600", "tcp"}, []string{peers[0].Address, peers[0].Transport})
		assert.Contains(t, peers[0].Detail, "shm")
	})

	t.Run("the other way", func(t *testing.T) { assert.Equal(t, "tcp", move(near, far, "back")) })

	t.Run("a neighbour still gets shm", func(t *testing.T) {
		assert.Equal(t, "shm", move(near, configure(t, nil).withSecret(secret).start(), "local"))
	})

	t.Run("doctor", func(t *testing.T) {
		code, out, _ := near.run("doctor", "--peer", "192.0.2.2:5600")
		assert.Equal(t, 0, code, out)
		assert.Regexp(t, `pass +peer 192.0.2.2:5600 .*will use tcp`, out)
	})

	for name, c := range map[string]struct {
		consumer   *node
		code, says string
	}{
		"another secret":  {configure(t, nil).withSecret(secret + "!"), "unauthorized", "same secret"},
		"no secret":       {configure(t, nil), "unauthorized", "only loopback"},
		"another network": {configure(t, object{"allowed_networks": []string{"127.0.0.0/8"}}).withSecret(secret), "unauthorized", "allowed_networks"},
		"shm alone":       {configure(t, only("shm")).withSecret(secret), "no_transport", "shm"},
	} {
		t.Run(name, func(t *testing.T) {
			event := c.consumer.start().pull(name, far.offer(name))
			assert.Equal(t, c.code, event.Code)
			assert.Contains(t, event.Cause, c.says)
			assert.True(t, c.consumer.untouched())
		})
	}
}

// The limit is only written where the kernel would show it, in a mount that no other process sees.
func TestArenaOverTheCgroupsLimit(t *testing.T) {
	t.Parallel()
	program(t)
	if !testkit.Isolated(t) {
		return
	}
	if err := syscall.Mount("none", "/sys/fs/cgroup", "tmpfs", 0, ""); err != nil {
		t.Skip("this test needs to mount in its namespace: ", err)
	}
	require.NoError(t, os.Mkdir("/sys/fs/cgroup/memory", 0o755))
	for _, file := range []string{"memory.max", "memory/memory.limit_in_bytes"} {
		require.NoError(t, os.WriteFile(filepath.Join("/sys/fs/cgroup", file), []byte("67108864\n"), 0o644))
	}

	n := configure(t, object{"cache": object{"blocks": 4096}})
	code, _, stderr := n.run("serve")
	assert.Equal(t, 1, code)
	assert.Regexp(t, `needs 96 MiB .*cgroup .* has 64 MiB`, stderr)
	code, out, _ := n.run("doctor")
	assert.Equal(t, 1, code)
	assert.Regexp(t, `fail +memory .*96 MiB.*64 MiB`, out)
	start(t, nil)
}
