package launch

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
)

func TestFailedStartsAreToldApart(t *testing.T) {
	leavesNothing(t)
	for fault, want := range map[faulty.Fault]string{
		faulty.ExitAtStart:  "exited before its handshake.*exit status 0.*" + faulty.ErrorText,
		faulty.WrongVersion: "protocol version 99 and this host speaks version 1",
		faulty.Certificate:  "holds a certificate",
		faulty.StraySocket:  "not a unix socket in the folder that it was given",
		faulty.NetRPC:       `"netrpc", not grpc`,
		faulty.OtherService: "a go-plugin program but not a kvhaul plugin",
		faulty.FailInOpen:   "^" + faulty.ErrorText + "$",
		faulty.PanicInOpen:  "went away while it was opening.*panic: " + faulty.ErrorText,
		faulty.HugeAddress:  "its address has 524288 bytes",
	} {
		t.Run(string(fault), func(t *testing.T) {
			t.Parallel()
			spec, _ := faultySpec(t, fault)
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
	for fault, want := range map[faulty.Fault]string{
		faulty.Silent:             "gave no handshake within .*" + faulty.ErrorText,
		faulty.HangAfterHandshake: "hung after its handshake",
		faulty.HangInOpen:         "hung after its handshake",
	} {
		t.Run(string(fault), func(t *testing.T) {
			t.Parallel()
			spec, _ := faultySpec(t, fault)
			// On a busy machine the plugin may need longer to get as far as its hang.
			for spec.Timeout = 500 * time.Millisecond; ; spec.Timeout *= 3 {
				began := time.Now()
				_, err := Start(t.Context(), spec)
				require.Error(t, err)
				require.WithinRange(t, time.Now(), began.Add(spec.Timeout), began.Add(spec.Timeout+FenceTime))
				if strings.HasSuffix(err.Error(), "hangs or is not a kvhaul plugin") && spec.Timeout < waitLimit {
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
	spec, log := faultySpec(t, faulty.Silent)
	cancel, failed := startUntilCancelled(t, spec)
	eventually(t, "the plugin never ran", func() bool { return strings.Contains(log.String(), faulty.ErrorText) })
	cancel()
	require.ErrorIs(t, receive(t, failed), context.Canceled)
}

func TestAHostKilledDuringOpenWouldLeaveNoSocket(t *testing.T) {
	leavesNothing(t)
	spec, _ := faultySpec(t, faulty.HangInOpen)
	cancel, failed := startUntilCancelled(t, spec)
	// The folder is made before the plugin runs.
	var given []string
	eventually(t, "the plugin never ran", func() bool {
		for _, pid := range procfs.Children(os.Getpid()) {
			env, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid)) // it is ours until the exec
			given = regexp.MustCompile("PLUGIN_UNIX_SOCKET_DIR=([^\x00]+)").FindStringSubmatch(string(env))
		}
		return given != nil
	})
	eventually(t, "the socket's folder stayed", func() bool {
		_, err := os.Stat(filepath.Dir(given[1]))
		return os.IsNotExist(err)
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
		spec.Timeout = waitLimit
		_, err := Start(t.Context(), spec)
		require.ErrorContains(t, err, want)
	}
}

func TestTheRightChecksumStarts(t *testing.T) {
	t.Parallel()
	spec, _ := faultySpec(t, faulty.None)
	program, err := os.ReadFile(spec.Path)
	require.NoError(t, err)
	sum := sha256.Sum256(program)
	spec.SHA256 = strings.ToUpper(hex.EncodeToString(sum[:]))
	require.Equal(t, "faulty", start(t, spec).Name)
}

func TestThePluginsEnvironment(t *testing.T) {
	spec, _ := faultySpec(t, faulty.None)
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
