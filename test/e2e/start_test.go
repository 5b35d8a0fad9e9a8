package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// This test is not parallel, so that it can tell that a failed Open leaves no process at all.
func TestOpeningFailsWithTheCauseAndLeavesNothing(t *testing.T) {
	prose := filepath.Join(t.TempDir(), "prose")
	require.NoError(t, os.WriteFile(prose, []byte("not a program"), 0o600))
	path := func(path string) option { return with(func(c *host.Config) { c.Transports[0].Path = path }) }
	fault := func(f faulty.Fault) option { return onFaulty(faulty.New(t, "tcp", f)) }

	for cause, broken := range map[string]option{
		"was not found":                    path(prose + ".absent"),
		"is not executable":                path(prose),
		"not a kvhaul plugin: exit status": path(testbin.Build(t, "cmd/kvhaul")),
		"has the sha256":                   with(func(c *host.Config) { c.Transports[0].SHA256 = strings.Repeat("0", 64) }),
		"plugin protocol version 99":       fault(faulty.WrongVersion),
		"tcp.*: " + faulty.ErrorText:       fault(faulty.FailInOpen),
		"panic: " + faulty.ErrorText:       fault(faulty.PanicInOpen),
		"last words: " + faulty.ErrorText:  fault(faulty.ExitAtStart),
		`unknown option "colour"`:          with(func(c *host.Config) { c.Transports[0].Options = map[string]string{"colour": "red"} }),
		"(?i)arena.*(memory|cgroup|limit)": with(func(c *host.Config) { c.Cache.Blocks = 1 << 30 }),
	} {
		config := configOf(t, "broken", broken)
		config.Transports = append(config.Transports, configOf(t, "", on("shm")).Transports...) // which does start
		config.Logger = hclog.NewNullLogger()
		_, err := host.Open(t.Context(), config)
		require.Error(t, err, cause)
		require.Regexp(t, cause, err.Error())
		require.Empty(t, procfs.Children(os.Getpid()), cause)
	}
}

func TestOpeningDoesNotWaitForEverForAPlugin(t *testing.T) {
	causes := map[faulty.Fault]string{
		faulty.Silent: "gave no handshake", faulty.HangAfterHandshake: "hung after its handshake", faulty.HangInOpen: "hung after its handshake",
	}
	each(t, []faulty.Fault{faulty.Silent, faulty.HangAfterHandshake, faulty.HangInOpen}, func(t *testing.T, fault faulty.Fault) {
		config := configOf(t, "broken", onFaulty(faulty.New(t, "tcp", fault)))
		config.Logger = hclog.NewNullLogger()
		// On a busy machine the time may run out before the plugin has got as far as its fault.
		for config.Timeouts.Start = brief / 4; ; config.Timeouts.Start *= 2 {
			began := time.Now()
			_, err := host.Open(t.Context(), config)
			require.Error(t, err)
			require.Less(t, time.Since(began), config.Timeouts.Start+waitLimit)
			if strings.Contains(err.Error(), causes[fault]) {
				return
			}
			require.Less(t, config.Timeouts.Start, waitLimit/2, "the cause is still: %v", err)
		}
	})
}

func TestASidecarThatCannotStartExitsWithTheCause(t *testing.T) {
	t.Parallel()
	_, err := rig.Start(t.Context(), testbin.Build(t, "cmd/kvhaul"), hosttest.Dir(t), configOf(t, "broken", onFaulty(faulty.New(t, "tcp", faulty.FailInOpen))))
	require.ErrorContains(t, err, faulty.ErrorText)
}

func TestAHostAttachesToAPluginThatWaitsUnderADebugger(t *testing.T) {
	t.Parallel()
	socket, plugin := testbin.Debug(t, "cmd/kvhaul-plugin-tcp")
	debugged := open(t, "debugged", on("tcp"), with(func(c *host.Config) { c.Transports[0].Path = socket }))
	require.Equal(t, plugin.Process.Pid, debugged.plugin().Pid)
	other := open(t, "other", on("tcp"))
	works(other, debugged)
	works(debugged, other)

	require.NoError(t, plugin.Process.Kill())
	testkit.Eventually(t, "the log asks for another", func() bool { return strings.Contains(debugged.log(), "no plugin waits at "+socket) })
}
