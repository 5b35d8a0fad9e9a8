package faulty

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// A Plugin sets the fault of every process that is started with its Path and Env.
type Plugin struct {
	Path string
	Env  map[string]string
	t    testing.TB
}

// New builds the program, and sets it up to run the named transport with a fault.
func New(t testing.TB, transport string, fault Fault) *Plugin {
	t.Helper()
	dir, err := os.MkdirTemp("/tmp", "faulty") // some faults put a socket here, so the path must be short
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	p := &Plugin{
		Path: testbin.Build(t, "internal/testing/faulty/kvhaul-plugin-faulty"),
		Env:  map[string]string{FileVariable: filepath.Join(dir, "fault"), TransportVariable: transport},
		t:    t,
	}
	p.Set(fault)
	return p
}

// Set changes the fault.
func (p *Plugin) Set(fault Fault) {
	p.t.Helper()
	file := p.Env[FileVariable]
	require.NoError(p.t, os.WriteFile(file+".new", []byte(fault), 0o600))
	require.NoError(p.t, os.Rename(file+".new", file)) // so that the plugin never reads half a name
}
