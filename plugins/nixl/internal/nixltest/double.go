// Package nixltest holds what the nixl plugin's tests share: the C double of
// NIXL, and a way to ask for the real one.
package nixltest

import (
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

//go:embed testdata/nixl_double.c
var doubleSource string

// built is the folder of what this process has compiled.
var built struct {
	sync.Mutex
	dir string
}

// Run runs the tests, and then removes what they built. Call it from TestMain.
func Run(m *testing.M) int {
	defer func() { os.RemoveAll(built.dir) }()
	return m.Run()
}

// once returns the path of the named file, which command makes the first time.
func once(t testing.TB, name string, command func(path string) *exec.Cmd) string {
	t.Helper()
	built.Lock()
	defer built.Unlock()
	if built.dir == "" {
		dir, err := os.MkdirTemp("", "nixltest")
		require.NoError(t, err)
		built.dir = dir
	}
	path := filepath.Join(built.dir, name)
	if _, err := os.Stat(path); err != nil {
		out, err := command(path).CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	return path
}

// Double returns the path of the double, compiled with the given macros
// defined. It skips the test if there is no C compiler.
func Double(t testing.TB, macros ...string) string {
	t.Helper()
	var flags []string
	for _, m := range macros {
		flags = append(flags, "-D"+m)
	}
	return compileDouble(t, "libnixl_double"+strings.Join(macros, "")+".so", flags...)
}

// Wrapped returns the path of a library that needs the double, which lies beside
// it where the loader does not look.
func Wrapped(t testing.TB) string {
	t.Helper()
	inner := compileDouble(t, "libnixl_inner.so", "-Wl,-soname,libnixl_inner.so")
	return once(t, "libnixl_outer.so", func(path string) *exec.Cmd {
		return exec.Command("cc", "-shared", "-o", path, "-Wl,--no-as-needed", inner)
	})
}

func compileDouble(t testing.TB, name string, flags ...string) string {
	t.Helper()
	if _, err := exec.LookPath("cc"); err != nil {
		t.Skip("the double of NIXL needs a C compiler, and there is no cc on PATH")
	}
	return once(t, name, func(path string) *exec.Cmd {
		cmd := exec.Command("cc", append(flags, "-Wall", "-shared", "-fPIC", "-pthread", "-o", path, "-x", "c", "-")...)
		cmd.Stdin = strings.NewReader(doubleSource)
		return cmd
	})
}

// A Fault is what the double does with the transfers that are posted to it.
type Fault string

// The faults, which the double's source describes.
const (
	None       Fault = ""
	Disconnect Fault = "disconnect"
	Segfault   Fault = "segfault"
	Hang       Fault = "hang"
	Late       Fault = "late"
	FailLate   Fault = "fail_late"
)

// Faults controls the doubles that have Path as their parameter fault_file.
type Faults struct {
	Path string
	t    testing.TB
}

// NewFaults returns a control that is set to None.
func NewFaults(t testing.TB) *Faults {
	return &Faults{Path: filepath.Join(t.TempDir(), "fault"), t: t}
}

// Probes returns the faults of the reads by which the plugin tries a connection. The others spare those.
func (f *Faults) Probes() *Faults { return &Faults{t: f.t, Path: f.Path + ".probes"} }

// Set puts a fault in force, and lifts the one before.
func (f *Faults) Set(fault Fault) {
	require.NoError(f.t, os.WriteFile(f.Path+".new", []byte(fault), 0o600))
	require.NoError(f.t, os.Rename(f.Path+".new", f.Path))
}

// AwaitFault waits until a transfer has been posted under a fault.
func (f *Faults) AwaitFault() {
	Eventually(f.t, "the fault to strike", func() bool { return os.Remove(f.Path+".struck") == nil })
}
