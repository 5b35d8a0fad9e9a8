package guard

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	root   = "../.."
	module = "github.com/kvhaul/kvhaul/"
)

// output runs a program in the repository's root and returns the lines that it prints.
func output(t *testing.T, program string, args ...string) []string {
	var stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stderr, cmd.Env = root, &stderr, append(os.Environ(), "CGO_ENABLED=0")
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func read(t *testing.T, name string) string {
	text, err := os.ReadFile(filepath.Join(root, name))
	require.NoError(t, err)
	return string(text)
}

// glob returns the files that match any of the patterns, each of which must match some.
func glob(t *testing.T, patterns ...string) (names []string) {
	for _, pattern := range patterns {
		paths, err := filepath.Glob(filepath.Join(root, pattern))
		require.NoError(t, err)
		require.NotEmpty(t, paths, pattern)
		for _, path := range paths {
			names = append(names, strings.TrimPrefix(path, root+"/"))
		}
	}
	return names
}
