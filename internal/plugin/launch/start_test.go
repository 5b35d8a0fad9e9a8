package launch

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/rogue"
)

func TestFailedStartsAreToldApart(t *testing.T) {
	leavesNothing(t)
	for mode, want := range map[rogue.Mode]string{
		rogue.ExitAtStart:  "exited before its handshake.*exit status 0.*" + rogue.Complaint,
		rogue.WrongVersion: "protocol version 99 and this host speaks version 1",
		rogue.Certificate:  "holds a certificate",
		rogue.StraySocket:  "not a unix socket in the folder that it was given",
		rogue.NetRPC:       `"netrpc", not grpc`,
		rogue.OtherService: "a go-plugin program but not a kvhaul plugin",
		rogue.FailInOpen:   "^" + rogue.Complaint + "$",
		rogue.PanicInOpen:  "went away while it was opening.*panic: " + rogue.Complaint,
		rogue.HugeAddress:  "its address has 524288 bytes",
	} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			spec, _ := rogueSpec(t, mode)
			_, err := Start(t.Context(), spec)
			require.Error(t, err)
			require.Regexp(t, want, err.Error())
		})
	}
}

func TestTheDeadlineCoversAFileThatHangs(t *testing.T) {
	t.Parallel()
	pipe := filepath.Join(t.TempDir(), "plugin")
	require.NoError(t, syscall.Mkfifo(pipe, 0o700))
	_, err := Start(t.Context(), Spec{Path: pipe, SHA256: "00", Timeout: 10 * time.Millisecond})
	require.ErrorContains(t, err, "could not be read within 10ms")
	require.NoError(t, os.WriteFile(pipe, nil, 0)) // lets the reader go
}

func TestOneDeadlineCoversTheWholeStart(t *testing.T) {
	leavesNothing(t)
	for mode, want := range map[rogue.Mode]string{
		rogue.Silent:             "gave no handshake within .*" + rogue.Complaint,
		rogue.HangAfterHandshake: "hung after its handshake",
		rogue.HangInOpen:         "hung after its handshake",
	} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			spec, _ := rogueSpec(t, mode)
			// On a busy machine the plugin may need longer to get as far as its hang.
			for spec.Timeout = 500 * time.Millisecond; ; spec.Timeout *= 3 {
				began := time.Now()
				_, err := Start(t.Context(), spec)
				require.Error(t, err)
				require.WithinRange(t, time.Now(), began.Add(spec.Timeout), began.Add(spec.Timeout+FenceTime))
				if strings.HasSuffix(err.Error(), "hangs or is not a kvhaul plugin") && spec.Timeout < patience {
					continue
				}
				require.Regexp(t, want, err.Error())
				return
			}
		})
	}
}

// startUntilCancelled begins a start that does not time out, and returns where its error will arrive.
func startUntilCancelled(t *testing.T, spec Spec) (context.CancelFunc, <-chan error) {
	spec.Timeout = time.Hour
	ctx, cancel := context.WithCancel(t.Context())
	failed := make(chan error, 1)
	go func() {
		_, err := Start(ctx, spec)
		failed <- err
	}()
	return cancel, failed
}

func TestAStartCanBeCancelled(t *testing.T) {
	leavesNothing(t)
	spec, log := rogueSpec(t, rogue.Silent)
	cancel, failed := startUntilCancelled(t, spec)
	eventually(t, "the plugin never ran", func() bool { return strings.Contains(log.String(), rogue.Complaint) })
	cancel()
	require.ErrorIs(t, receive(t, failed), context.Canceled)
}

func TestAHostKilledDuringOpenWouldLeaveNoSocket(t *testing.T) {
	leavesNothing(t)
	spec, _ := rogueSpec(t, rogue.HangInOpen)
	cancel, failed := startUntilCancelled(t, spec)
	// The folder is made before the plugin runs.
	eventually(t, "the plugin never ran", func() bool { return len(procfs.Children(os.Getpid())) > 0 })
	eventually(t, "the socket's folder stayed", func() bool {
		files, err := os.ReadDir(os.TempDir())
		return err == nil && len(files) == 0
	})
	require.Empty(t, failed, "the start should still be waiting")
	cancel()
	require.ErrorIs(t, receive(t, failed), context.Canceled)
}

func TestProgramsThatCannotRunAreToldApart(t *testing.T) {
	leavesNothing(t)
	dir := t.TempDir()
	file := func(name string, mode os.FileMode) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte("prose"), mode))
		return filepath.Join(dir, name)
	}
	for want, spec := range map[string]Spec{
		"kvhaul-plugin-absent was not found beside": {Name: "absent"},
		"kvhaul-plugin-x was not found: correct":    {Name: "x", Path: dir},
		"is not executable":                         {Path: file("plain", 0o644)},
		"is not a program for this machine":         {Path: file("text", 0o755)},
		"but the config asks for 00":                {Path: file("other", 0o755), SHA256: "00"},
	} {
		spec.Timeout = patience
		_, err := Start(t.Context(), spec)
		require.ErrorContains(t, err, want)
	}
}

func TestTheRightChecksumStarts(t *testing.T) {
	t.Parallel()
	spec, _ := rogueSpec(t, rogue.Honest)
	program, err := os.ReadFile(spec.Path)
	require.NoError(t, err)
	sum := sha256.Sum256(program)
	spec.SHA256 = strings.ToUpper(hex.EncodeToString(sum[:]))
	require.Equal(t, "rogue", start(t, spec).Name)
}

func TestALongTemporaryFolderDoesNotOverflowTheSocketPath(t *testing.T) {
	spec, _ := rogueSpec(t, rogue.Honest)
	long := filepath.Join(t.TempDir(), strings.Repeat("d", 120))
	require.NoError(t, os.Mkdir(long, 0o700))
	t.Setenv("TMPDIR", long)
	start(t, spec)
}

func TestThePluginsEnvironment(t *testing.T) {
	spec, _ := rogueSpec(t, rogue.Honest)
	t.Setenv(SecretVariable, "for hosts only")
	t.Setenv("PLUGIN_CLIENT_CERT", "for the engine's own host")
	t.Setenv("INHERITED", "from the host")
	t.Setenv("OVERRIDDEN", "from the host")
	spec.Env["OVERRIDDEN"] = "from the config"

	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", start(t, spec).PID()))
	require.NoError(t, err)
	env := strings.Split(string(text), "\x00")
	for entry, want := range map[string]bool{
		"INHERITED=from the host":                      true,
		"OVERRIDDEN=from the config":                   true,
		"OVERRIDDEN=from the host":                     false,
		SecretVariable + "=for hosts only":             false,
		"PLUGIN_CLIENT_CERT=for the engine's own host": false,
	} {
		require.Equal(t, want, slices.Contains(env, entry), entry)
	}
}
