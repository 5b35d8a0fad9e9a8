package testbin

import (
	"fmt"
	"os"
	"os/exec"
	"sync"
	"testing"
)

// release is the commit that compatibility is promised with.
const release = "9c741c8"

// Released returns a folder with the release's source, and with its programs in bin. They are built
// from git history, and the test is skipped where that is not at hand.
func Released(t testing.TB) string {
	t.Helper()
	if out, err := exec.CommandContext(t.Context(), "git", "cat-file", "-e", release+"^{commit}").CombinedOutput(); err != nil {
		t.Skipf("this test needs git, and a clone with the commit %s: %v %s", release, err, out)
	}
	dir, err := buildRelease()
	if err != nil {
		t.Fatalf("building the commit %s: %v", release, err)
	}
	return dir
}

var buildRelease = sync.OnceValues(func() (string, error) {
	root, dir, unlock, err := lock("release-" + release)
	if err != nil {
		return "", err
	}
	defer unlock()
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	// It gets its name only once it is whole.
	cmd := exec.Command("sh", "-ec", `rm -rf "$1.new"; mkdir "$1.new"; git archive "$2" | tar -xC "$1.new"
		go -C "$1.new" build -buildvcs=false -o bin/ ./cmd/kvhaul ./cmd/kvhaul-plugin-shm ./cmd/kvhaul-plugin-tcp
		mv "$1.new" "$1"`, "sh", dir, release)
	cmd.Dir, cmd.Env = root, append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return dir, nil
})
