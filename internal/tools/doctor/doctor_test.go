package doctor

import (
	"math"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
)

func TestRDMA(t *testing.T) {
	machine := func(state string, uverbs bool) fstest.MapFS {
		const port = "sys/class/infiniband/mlx5_0/ports/1/"
		root := fstest.MapFS{
			port + "state": {Data: []byte(state)}, port + "link_layer": {Data: []byte("Ethernet\n")}, port + "rate": {Data: []byte("400 Gb/sec\n")},
		}
		if uverbs {
			root["dev/infiniband/uverbs0"] = &fstest.MapFile{}
		}
		return root
	}
	for _, c := range []struct {
		root   fstest.MapFS
		wanted bool
		status Status
		says   string
	}{
		{machine("4: ACTIVE\n", true), true, Pass, "mlx5_0:1 is ACTIVE (Ethernet, 400 Gb/sec)"},
		{machine("4: ACTIVE\n", true), false, Skip, "as nixl would"},
		{machine("4: ACTIVE\n", false), true, Warn, "no uverbs device"},
		{machine("1: DOWN\n", true), true, Warn, "no port is active"},
		{fstest.MapFS{}, true, Warn, "there is no device"},
		{fstest.MapFS{}, false, Skip, "there is no device"},
	} {
		check := rdma(c.root, rdmaPorts(c.root), c.wanted)
		assert.Equal(t, c.status, check.Status, check)
		assert.Contains(t, check.Detail, c.says)
	}
}

func TestMemlock(t *testing.T) {
	assert.Equal(t, Fail, memlock(3<<29, 1<<30, true).Status)
	assert.Equal(t, Skip, memlock(8<<20, 1<<30, false).Status)
	assert.Equal(t, Pass, memlock(math.MaxInt, 1<<30, true).Status)
}

func TestMemory(t *testing.T) {
	const need, blocks = 1 << 30, 1024
	assert.Equal(t, Pass, memory(need, blocks, 2<<30, "here").Status)
	assert.Equal(t, Warn, memory(need, blocks, need, "here").Status)
	short := memory(need, blocks, 512<<20, "here")
	assert.Equal(t, Fail, short.Status)
	assert.Equal(t, "lower cache.blocks to 256, or add memory", short.Fix)
}
