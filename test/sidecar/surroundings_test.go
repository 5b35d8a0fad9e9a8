package sidecar

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// replacePlugin kills the first transport's plugin, and waits until another is ready.
func (n *node) replacePlugin() {
	n.t.Helper()
	old := n.status().Transports[0].PID
	require.NoError(n.t, syscall.Kill(old, syscall.SIGKILL))
	testkit.Eventually(n.t, "the plugin's restart", func() bool {
		plugin := n.status().Transports[0]
		return plugin.State == "ready" && plugin.PID != old
	})
}

func TestPluginsStartAndRestartWhateverTMPDIRIs(t *testing.T) {
	t.Parallel()
	long := filepath.Join(t.TempDir(), strings.Repeat("d", 120))
	require.NoError(t, os.Mkdir(long, 0o700))
	// Not even root can make a file in /proc.
	for name, tmpdir := range map[string]string{"long": long, "missing": "/nowhere", "read-only": "/proc", "removed later": ""} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := configure(t, only("tcp"))
			if tmpdir != "" {
				n.env = []string{"TMPDIR=" + tmpdir}
			}
			n.start()
			require.NoError(t, os.Remove(rig.TempDir(n.files.Dir)))
			n.replacePlugin()
			move(n, start(t, only("tcp")), "r")
		})
	}
}

// withOwnTmp is [testkit.Isolated], with an empty /tmp and /dev/shm.
func withOwnTmp(t *testing.T) bool {
	if strings.HasPrefix(program(t), "/tmp/") {
		t.Skip("this test hides /tmp, so it needs a checkout elsewhere")
	}
	faulty.New(t, "tcp", faulty.None)
	if !testkit.Isolated(t, []string{"sh", "-ec", "mount -t tmpfs none /tmp; mount -t tmpfs none /dev/shm"}) {
		return false
	}
	for _, dir := range []string{"/tmp", "/dev/shm"} {
		require.NoError(t, syscall.Mount("none", dir, "tmpfs", 0, ""))
		t.Cleanup(func() { assert.NoError(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	}
	return true
}

func launchFolders() []string {
	inTmp, _ := filepath.Glob("/tmp/kvhaul-launch-*") // the patterns are valid
	inShm, _ := filepath.Glob("/dev/shm/kvhaul-launch-*")
	return append(inTmp, inShm...)
}

func TestTmpMayBeReadOnly(t *testing.T) {
	t.Parallel()
	if !withOwnTmp(t) {
		return
	}
	require.NoError(t, syscall.Mount("", "/tmp", "", syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	n := configure(t, nil)
	n.env = []string{"TMPDIR=/nowhere"}
	n.start().replacePlugin()
	move(n, start(t, nil), "r")

	for _, command := range [][]string{{"doctor"}, {"conform", "tcp", "--run", "no-file"}} {
		cmd := n.command(t.Context(), command...)
		if command[0] != "doctor" {
			cmd.Args = cmd.Args[:len(cmd.Args)-2] // it takes no --config
		}
		out, err := cmd.CombinedOutput()
		assert.NoError(t, err, "%s", out)
	}
	assert.Empty(t, launchFolders())
}

func TestTheNextHostRemovesTheFolderOfAKilledLaunch(t *testing.T) {
	t.Parallel()
	if !withOwnTmp(t) {
		return
	}
	silent := faulty.New(t, "tcp", faulty.Silent)
	inTmp := func(settings object) *node {
		n := configure(t, settings)
		n.env = []string{"TMPDIR=/tmp"}
		return n
	}
	stuck := inTmp(object{"transports": []object{{"name": "faulty", "path": silent.Path, "env": silent.Env}}})
	stuck.launch()
	testkit.Eventually(t, "the launch", func() bool { return strings.Contains(stuck.Log(), faulty.ErrorText) })
	folders := launchFolders()
	require.Len(t, folders, 1)
	info, err := os.Stat(folders[0])
	require.NoError(t, err)
	assert.Equal(t, os.ModeDir|0o700, info.Mode())

	inTmp(nil).start()
	assert.Equal(t, folders, launchFolders(), "a folder that is in use must stay")
	stuck.Kill()
	inTmp(nil).start()
	assert.Empty(t, launchFolders())
}

func TestASocketInADeepFolder(t *testing.T) {
	t.Parallel()
	n := configure(t, object{"socket": "s"})
	deep := filepath.Join(n.files.Dir, strings.Repeat("d", 200))
	require.NoError(t, os.Mkdir(deep, 0o700))
	n.wrapper = []string{"env", "--chdir", deep}
	n.launch()
	n.metricsAddress()
	code, _, stderr := n.run("status")
	assert.Equal(t, 0, code, stderr)

	far := configure(t, object{"socket": deep + "/s"})
	for _, command := range []string{"serve", "status"} {
		code, _, stderr := far.run(command)
		assert.Equal(t, 2, code, command)
		assert.Contains(t, stderr, fmt.Sprintf("has %d bytes", len(deep)+2))
	}
}

// withFullLog makes the sidecar's standard error a pipe that is full, and returns its other end.
func (n *node) withFullLog() *os.File {
	path := filepath.Join(n.t.TempDir(), "log")
	require.NoError(n.t, syscall.Mkfifo(path, 0o600))
	fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	require.NoError(n.t, err)
	for err == nil {
		_, err = syscall.Write(fd, []byte(strings.Repeat("\n", 4096)))
	}
	require.ErrorIs(n.t, err, syscall.EAGAIN)
	pipe := os.NewFile(uintptr(fd), path)
	n.t.Cleanup(func() { pipe.Close() })
	n.wrapper = slices.Concat(n.wrapper, []string{"sh", "-c", `exec "$@" 2>"$0"`, path})
	return pipe
}

func TestAFullLogHoldsUpNothing(t *testing.T) {
	t.Parallel()
	noisy := faulty.New(t, "tcp", faulty.Flood)
	settings := object{"transports": []object{{"name": "faulty", "path": noisy.Path, "env": noisy.Env}}}
	producer, n := start(t, settings), configure(t, settings)
	n.withFullLog()
	n.start()
	ticket := producer.offer("withdrawn")
	require.NoError(t, producer.Cancel(t.Context(), "withdrawn"))
	producer.event()
	assert.Equal(t, "lease_expired", n.pull("withdrawn", ticket).Code)
	n.replacePlugin()
	move(producer, n, "r")

	plugins := n.status()
	n.signal(syscall.SIGTERM)
	n.assertCleanExit(plugins)
}

func TestAFullLogDoesNotHoldUpAFailedStart(t *testing.T) {
	t.Parallel()
	for code, settings := range map[int]object{1: only("absent"), 2: {"colour": "red"}} {
		n := configure(t, settings)
		n.withFullLog()
		n.launch()
		assert.Equal(t, code, n.exitCode())
	}
}

func TestALogThatFlowsAgainHasWhatItMissed(t *testing.T) {
	t.Parallel()
	n := configure(t, only("tcp"))
	pipe := n.withFullLog()
	n.start().replacePlugin()
	var log testkit.Transcript
	go func() { _, _ = pipe.WriteTo(&log) }() // until the pipe is closed
	testkit.Eventually(t, "the lines", func() bool {
		return strings.Contains(log.String(), "sidecar ready") && strings.Contains(log.String(), "SIGKILL")
	})
}
