// Package hosttest ties the hosts of package rig to a test: an error fails the test, and its end
// kills them. A test that wants a host in its own process calls host.Open.
package hosttest

import (
	"context"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// startLimit has to cover a start in an emulated machine.
const startLimit = 3 * time.Minute

// Dir is rig.NewDir, until the end of the test.
func Dir(t testing.TB) string {
	t.Helper()
	dir, err := rig.NewDir("kvhaul")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// Start is rig.Start, until the end of the test.
func Start(t testing.TB, program, dir string, config host.Config) *rig.Host {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), startLimit)
	defer cancel()
	h, err := rig.Start(ctx, program, dir, config)
	require.NoError(t, err)
	closeAtEnd(t, h)
	return h
}

// Launch is rig.Launch, until the end of the test.
func Launch(t testing.TB, cmd *exec.Cmd, files rig.Files) *rig.Host {
	t.Helper()
	h, err := rig.Launch(cmd, files)
	require.NoError(t, err)
	closeAtEnd(t, h)
	return h
}

func closeAtEnd(t testing.TB, h *rig.Host) {
	t.Cleanup(func() {
		assert.NoError(t, h.Close())
		if t.Failed() {
			t.Logf("the log of the host at %s:\n%s", h.Socket, h.Log())
		}
	})
}
