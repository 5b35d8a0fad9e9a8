package sidecar

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func TestTCPAdvertisesAnotherPort(t *testing.T) {
	t.Parallel()
	forwarder, err := net.Listen("tcp", "127.0.0.15:0")
	require.NoError(t, err)
	defer forwarder.Close()
	port := freePort(t, "127.0.0.15")
	producer := start(t, tcpAt("127.0.0.15:0", object{"port": port, "advertise_port": portOf(forwarder.Addr().String())}))
	var forwarded atomic.Int64
	go func() {
		for {
			from, err := forwarder.Accept()
			if err != nil {
				return
			}
			if to, err := net.Dial("tcp", "127.0.0.15:"+port); err == nil {
				forwarded.Add(1)
				go func() { _, _ = io.Copy(to, from); to.Close() }()
				go func() { _, _ = io.Copy(from, to); from.Close() }()
			}
		}
	}()
	move(producer, start(t, nil), "r")
	assert.Positive(t, forwarded.Load())
}

func TestAReadOnlyRoot(t *testing.T) {
	program(t)
	if !testkit.Isolated(t, []string{"mount", "-t", "tmpfs", "none", "/mnt"}) {
		return
	}
	// The sidecars can write to their socket's folder alone, whose path is too long for a plugin's socket.
	testkit.Run(t, "mount", "-t", "tmpfs", "none", "/mnt")
	var nodes []*node
	for i := range 2 {
		dir := fmt.Sprintf("/mnt/%070d", i)
		require.NoError(t, os.Mkdir(dir, 0o700))
		n := configure(t, object{"socket": dir + "/s"})
		n.files.Socket, n.env = dir+"/s", []string{"TMPDIR="}
		n.wrapper = []string{"unshare", "--mount", "sh", "-ec", `for d in /tmp /dev/shm; do mount --rbind $d $d; mount -o remount,bind,ro $d; done; exec "$@"`, "sh"}
		nodes = append(nodes, n.start())
	}
	require.NoError(t, nodes[0].RestartTransport(t.Context(), "shm"))
	assert.Equal(t, "shm", move(nodes[0], nodes[1], "r"))
	left, _ := filepath.Glob("/mnt/*/kvhaul-*") // the pattern is valid
	assert.Empty(t, left)
}
