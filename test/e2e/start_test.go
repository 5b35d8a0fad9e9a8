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
	"github.com/kvhaul/kvhaul/internal/testing/rogue"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// This test is not parallel, so that it can tell that a failed Open leaves no process at all.
func TestOpeningFailsWithTheCauseAndLeavesNothing(t *testing.T) {
	prose := filepath.Join(t.TempDir(), "prose")
	require.NoError(t, os.WriteFile(prose, []byte("not a program"), 0o600))
	path := func(path string) option { return with(func(c *host.Config) { c.Transports[0].Path = path }) }
	mode := func(m rogue.Mode) option { return directed(rogue.New(t, "tcp", m)) }

	for cause, broken := range map[string]option{
		"was not found":                    path(prose + ".absent"),
		"is not executable":                path(prose),
		"not a kvhaul plugin: exit status": path(testbin.Build(t, "cmd/kvhaul")),
		"has the sha256":                   with(func(c *host.Config) { c.Transports[0].SHA256 = strings.Repeat("0", 64) }),
		"plugin protocol version 99":       mode(rogue.WrongVersion),
		"tcp.*: " + rogue.Complaint:        mode(rogue.FailInOpen),
		"panic: " + rogue.Complaint:        mode(rogue.PanicInOpen),
		"last words: " + rogue.Complaint:   mode(rogue.ExitAtStart),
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
	causes := map[rogue.Mode]string{
		rogue.Silent: "gave no handshake", rogue.HangAfterHandshake: "hung after its handshake", rogue.HangInOpen: "hung after its handshake",
	}
	each(t, []rogue.Mode{rogue.Silent, rogue.HangAfterHandshake, rogue.HangInOpen}, func(t *testing.T, mode rogue.Mode) {
		config := configOf(t, "broken", directed(rogue.New(t, "tcp", mode)))
		config.Logger = hclog.NewNullLogger()
		// On a busy machine the time may run out before the plugin has got as far as its mode.
		for config.Timeouts.Start = brief / 4; ; config.Timeouts.Start *= 2 {
			began := time.Now()
			_, err := host.Open(t.Context(), config)
			require.Error(t, err)
			require.Less(t, time.Since(began), config.Timeouts.Start+patience)
			if strings.Contains(err.Error(), causes[mode]) {
				return
			}
			require.Less(t, config.Timeouts.Start, patience/2, "the cause is still: %v", err)
		}
	})
}

func TestASidecarThatCannotStartExitsWithTheCause(t *testing.T) {
	t.Parallel()
	dir, err := rig.NewDir("e2e")
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	_, err = rig.Start(t.Context(), testbin.Build(t, "cmd/kvhaul"), dir, configOf(t, "broken", directed(rogue.New(t, "tcp", rogue.FailInOpen))))
	require.ErrorContains(t, err, rogue.Complaint)
}
