package sidecar

import (
	"context"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheCurlExample(t *testing.T) {
	t.Parallel()
	for _, tool := range []string{"curl", "jq"} {
		if _, err := exec.LookPath(tool); err != nil {
			t.Skip("the example needs curl and jq: ", err)
		}
	}
	env := append(os.Environ(), "KVHAUL="+program(t))
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	defer cancel()
	script := exec.CommandContext(ctx, "../../examples/curl/run.sh")
	script.Env, script.Cancel = env, func() error { return script.Process.Signal(syscall.SIGTERM) }
	out, err := script.CombinedOutput()
	assert.NoError(t, err, "%s", out)
	assert.Regexp(t, `(?s)"op":"pull","status":"ok".*"op":"offer","status":"ok".*The bytes match`, string(out))
}
