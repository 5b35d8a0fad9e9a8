package doctor

import (
	"math"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/host"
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
		{machine("4: ACTIVE\n", true), false, Warn, "over tcp"},
		{machine("4: ACTIVE\n", false), false, Skip, "as nixl would"},
		{machine("1: DOWN\n", true), false, Skip, "as nixl would"},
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
	assert.Equal(t, Fail, memlock(3<<29, 1<<30, 1).Status)
	assert.Equal(t, Skip, memlock(8<<20, 1<<30, 0).Status)
	assert.Equal(t, Pass, memlock(15<<30, 1<<30, 7).Status)
	assert.Contains(t, memlock(15<<30, 1<<30, 8).Detail, "locks 16 GiB")

	t.Setenv("UCX_NET_DEVICES", "")
	ports := []rdmaPort{{name: "mlx5_1:1"}, {name: "mlx5_1:2"}, {name: "mlx5_10:1"}, {name: "mlx5_2:1"}}
	for want, transport := range []host.Transport{
		{Name: "tcp"},
		{Name: "nixl", Options: map[string]string{"devices": `["mlx5_10:1"]`}},
		{Name: "nixl", Env: map[string]string{"UCX_NET_DEVICES": "^mlx5_2:1"}},
		{Name: "nixl"},
	} {
		assert.Equal(t, want, devicesUsed([]host.Transport{transport}, ports))
	}
	assert.Equal(t, Pass, memlock(math.MaxInt, 1<<30, 1).Status)
}

func TestMemory(t *testing.T) {
	const need, blocks = 1 << 30, 1024
	assert.Equal(t, Pass, memory(need, blocks, 2<<30, "here").Status)
	assert.Equal(t, Warn, memory(need, blocks, need, "here").Status)
	short := memory(need, blocks, 512<<20, "here")
	assert.Equal(t, Fail, short.Status)
	assert.Equal(t, "lower cache.blocks to 256, or add memory", short.Fix)
}
