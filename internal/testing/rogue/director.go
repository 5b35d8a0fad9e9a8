package rogue

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// A Director sets the mode of every plugin that is started with its Path and Env.
type Director struct {
	Path string
	Env  map[string]string
	t    testing.TB
}

// New builds the plugin and returns a director of it, around the named real transport.
func New(t testing.TB, transport string, mode Mode) *Director {
	t.Helper()
	d := &Director{
		Path: testbin.Build(t, "internal/testing/rogue/rogue-plugin"),
		Env:  map[string]string{ModeFileVariable: filepath.Join(t.TempDir(), "mode"), TransportVariable: transport},
		t:    t,
	}
	d.Set(mode)
	return d
}

// Set changes the mode.
func (d *Director) Set(mode Mode) {
	d.t.Helper()
	file := d.Env[ModeFileVariable]
	require.NoError(d.t, os.WriteFile(file+".new", []byte(mode), 0o600))
	require.NoError(d.t, os.Rename(file+".new", file)) // the plugin never sees half a mode
}
