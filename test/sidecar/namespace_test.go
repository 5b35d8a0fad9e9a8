package sidecar

import (
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func TestTwoMachines(t *testing.T) {
	t.Parallel()
	if !withMachines(t) {
		return
	}
	here, there := newMachine(t), newMachine(t)
	join(here, there, 0)
	far := there.configure(object{"listen": "0.0.0.0:5600", "advertise": "10.0.0.2"}).start()
	near := here.configure(object{"listen": "10.0.0.1:5600", "allowed_networks": []string{"10.0.0.0/24"}}).start()

	t.Run("shm gives way to tcp", func(t *testing.T) {
		assert.Equal(t, "tcp", move(far, near, "r"))
		peers := near.status().Peers
		require.Len(t, peers, 1)
		assert.Equal(t, []string{"10.0.0.2:5600", "tcp"}, []string{peers[0].Address, peers[0].Transport})
		assert.Contains(t, peers[0].Detail, "shm")
	})

	t.Run("the other way", func(t *testing.T) { assert.Equal(t, "tcp", move(near, far, "back")) })

	t.Run("a neighbour still gets shm", func(t *testing.T) {
		assert.Equal(t, "shm", move(near, here.configure(nil).withDescriptors(128).start(), "local"))
	})

	t.Run("metrics stay on the machine", func(t *testing.T) {
		address := far.metricsAddress()
		for m, open := range map[*machine]bool{here: false, there: true} {
			m.within(func() {
				c, err := net.Dial("tcp", address)
				if assert.Equal(t, open, err == nil, err) && open {
					c.Close()
				}
			})
		}
	})

	t.Run("doctor", func(t *testing.T) {
		code, out, _ := near.run("doctor", "--peer", "10.0.0.2:5600")
		assert.Equal(t, 0, code, out)
		assert.Regexp(t, `pass +peer 10.0.0.2:5600 .*will use tcp`, out)
	})

	for name, c := range map[string]struct {
		consumer   *node
		code, says string
	}{
		"another secret":  {here.configure(nil).withSecret(secret + "!"), "unauthorized", "same secret"},
		"no secret":       {configure(t, nil), "unauthorized", "only loopback"},
		"another network": {here.configure(object{"allowed_networks": []string{"127.0.0.0/8"}}), "unauthorized", "allowed_networks"},
		"shm alone":       {here.configure(only("shm")), "no_transport", "shm"},
	} {
		t.Run(name, func(t *testing.T) {
			event := c.consumer.start().pull(name, far.offer(name))
			assert.Equal(t, c.code, event.Code)
			assert.Contains(t, event.Cause, c.says)
			assert.True(t, c.consumer.untouched())
		})
	}
}

// The limits are only written where the kernel would show them, in a mount that no other process sees.
func TestACgroupsLimitsAreTooTight(t *testing.T) {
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

	for want, cache := range map[string]object{
		`needs 56 MiB .*its plugins 48 MiB more.* has 64 MiB`: {"blocks": 2389},
		`needs 2 GiB .*its plugins 10 GiB more.* has 64 MiB`:  {"blocks": 1<<31 - 1, "dtype": "uint8", "layers": 1, "mla": true, "kv_heads": 1, "head_size": 1, "block_size": 1},
		`cache.blocks is 2147483648.* 2147483647`:             {"blocks": 1 << 31},
	} {
		code, _, stderr := configure(t, object{"cache": cache}).run("serve")
		assert.NotZero(t, code)
		assert.Regexp(t, want, stderr)
	}
	_, out, _ = configure(t, object{"cache": object{"blocks": 2389}}).run("doctor")
	assert.Regexp(t, `fail +memory .*56 MiB.*64 MiB.*they need 48 MiB`, out)
	running, other := start(t, nil), start(t, nil)

	require.NoError(t, os.Mkdir("/sys/fs/cgroup/pids", 0o755))
	for _, folder := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/pids"} {
		require.NoError(t, os.WriteFile(folder+"/pids.max", []byte("100\n"), 0o644))
		require.NoError(t, os.WriteFile(folder+"/pids.current", []byte("96\n"), 0o644))
	}
	const refusal = `need up to \d+ more tasks .*pids.max of cgroup .* leaves 4`
	code, _, stderr = configure(t, nil).run("serve")
	assert.Equal(t, 1, code)
	assert.Regexp(t, refusal, stderr)
	_, out, _ = configure(t, nil).run("doctor")
	assert.Regexp(t, `fail +tasks .*`+refusal, out)
	assert.Regexp(t, refusal, running.RestartTransport(t.Context(), "tcp"))
	move(running, other, "it goes on")
}
