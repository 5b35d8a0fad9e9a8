package testbin

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Debug starts a plugin as a debugger would, and returns once it waits at the socket for a host.
func Debug(t testing.TB, pkg string) (socket string, plugin *exec.Cmd) {
	t.Helper()
	dir, err := os.MkdirTemp("", "kvhaul") // with the test's name, the path would be too long for a socket
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	socket = filepath.Join(dir, "debug.sock")
	plugin = exec.CommandContext(t.Context(), Build(t, pkg), "--debug", socket)
	stderr, err := plugin.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, plugin.Start())
	t.Cleanup(func() { _ = plugin.Wait() }) // it is killed
	line, err := bufio.NewReader(stderr).ReadString('\n')
	require.NoError(t, err)
	require.Contains(t, line, "Waiting at "+socket)
	return socket, plugin
}
