package examples_test

import (
	"bytes"
	"crypto/rand"
	"os"
	"os/exec"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
)

// This test lives outside the example's module, so that the example depends on the SDK alone.
func TestAHostLoadsTheExampleByConfigAlone(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	build := exec.Command("go", "build", "-buildvcs=false", "-o", dir+"/", ".")
	build.Dir, build.Env = "transport", append(os.Environ(), "CGO_ENABLED=0")
	out, err := build.CombinedOutput()
	require.NoError(t, err, "%s", out)

	open := func() *host.Host {
		h, err := host.Open(t.Context(), host.Config{
			Listen:     "127.0.0.1:0",
			Cache:      host.Cache{Model: "m", DType: "bfloat16", Layers: 4, KVHeads: 8, HeadSize: 128, Blocks: 4},
			Transports: []host.Transport{{Name: "example", Path: dir, Options: map[string]string{"port": "0"}}},
			Logger:     hclog.New(&hclog.LoggerOptions{Output: t.Output()}),
		})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, h.Close()) })
		return h
	}
	producer, consumer := open(), open()
	rand.Read(producer.Arena())

	blocks := []int{0, 1, 2, 3}
	ticket, err := producer.Offer(host.Offer{ID: "r", Blocks: blocks, Tokens: 64})
	require.NoError(t, err)
	require.NoError(t, consumer.Pull(host.Pull{ID: "r", Tickets: []host.Ticket{ticket}, Blocks: blocks}))
	event, err := consumer.Next(t.Context())
	require.NoError(t, err)
	require.True(t, event.OK(), event.Cause)
	assert.Equal(t, "example", event.Transport)
	assert.True(t, bytes.Equal(producer.Arena(), consumer.Arena()), "the caches differ")
}
