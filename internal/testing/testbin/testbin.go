// Package testbin builds the programs that tests run as real processes.
package testbin

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

var built sync.Map // package to func() (string, error)

// Build returns the program of a main package, named from the module's root: "cmd/kvhaul".
// All programs land in one folder, so kvhaul finds the plugins that have been built. The folder
// is kept, which lets the go command skip the ones that are up to date.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	once, _ := built.LoadOrStore(pkg, sync.OnceValues(func() (string, error) { return build(pkg) }))
	program, err := once.(func() (string, error))()
	if err != nil {
		t.Fatalf("building %s: %v", pkg, err)
	}
	return program
}

// Wrap returns a script, named like the program of pkg, that runs a line of shell and then that program.
func Wrap(t testing.TB, pkg, line string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), path.Base(pkg))
	script := fmt.Sprintf("#!/bin/sh\n%s\nexec '%s'\n", line, Build(t, pkg))
	syscall.ForkLock.RLock() // a child forked while the file is open for writing would keep it from being run
	defer syscall.ForkLock.RUnlock()
	if err := os.WriteFile(file, []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	return file
}

// lock returns the module's root, and the path of something to build, which is the caller's until
// unlock: the tests of several packages run at once.
func lock(name string) (root, target string, unlock func(), err error) {
	out, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/kvhaul/kvhaul").Output()
	if err != nil {
		return "", "", nil, fmt.Errorf("finding the module's root: %w", err)
	}
	root = strings.TrimSpace(string(out))
	dir := filepath.Join(root, ".tools", "testbin")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", "", nil, err
	}
	target = filepath.Join(dir, name)
	file, err := os.Create(target + ".lock")
	if err != nil {
		return "", "", nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); err != nil {
		return "", "", nil, errors.Join(err, file.Close())
	}
	return root, target, func() { file.Close() }, nil
}

func build(pkg string) (string, error) {
	root, program, unlock, err := lock(path.Base(pkg))
	if err != nil {
		return "", err
	}
	defer unlock()

	cmd := exec.Command("go", "build", "-buildvcs=false", "-o", program, "./"+pkg)
	cmd.Dir, cmd.Env = root, append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return program, nil
}
