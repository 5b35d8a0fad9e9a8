package demo

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

func TestTheDemoLosesOneRequestInMidTransfer(t *testing.T) {
	testbin.Build(t, "cmd/kvhaul-plugin-shm")
	testbin.Build(t, "cmd/kvhaul-plugin-tcp")
	var out strings.Builder
	require.NoError(t, Run(t.Context(), testbin.Build(t, "cmd/kvhaul"), "shm", &out))

	require.Regexp(t, `(?s)request 3 .* ok .*\] [1-9]\d?%   kill -9 .*request 4 failed as plugin_crashed: .*SIGKILL.*request 5 .* ok `, out.String())
	require.Regexp(t, `(?s)%   kvhaul reload.*request 7 ended ok .*request 8 .* ok over tcp `, out.String())
	require.Equal(t, 7, strings.Count(out.String(), "every byte verified"))
	require.NotContains(t, out.String(), "\x1b", "colour is for terminals")
	require.Empty(t, procfs.Children(os.Getpid()))
}
