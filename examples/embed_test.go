package examples_test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

func TestTheEmbedExample(t *testing.T) {
	t.Parallel()
	testbin.Build(t, "cmd/kvhaul-plugin-shm")
	testbin.Build(t, "cmd/kvhaul-plugin-tcp")
	out, err := exec.CommandContext(t.Context(), testbin.Build(t, "examples/embed")).CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "pulled 3670016 bytes over shm\n")
	require.Contains(t, string(out), "offer request-1 ended, ok: true\n")
}
