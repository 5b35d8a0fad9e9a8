package nixl

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A machine is a made-up /sys and /dev, shaped like that of a real model.
type machine struct {
	fstest.MapFS
	gpus []string
}

func newMachine() *machine { return &machine{MapFS: fstest.MapFS{}} }

func (m *machine) write(name string, value any) {
	m.MapFS[name] = &fstest.MapFile{Data: fmt.Appendln(nil, value)}
}

func (m *machine) link(name, target string) {
	m.MapFS[name] = &fstest.MapFile{Data: []byte(target), Mode: fs.ModeSymlink}
}

func (m *machine) plug(at string, node int, vendor, class string) {
	m.link("sys/bus/pci/devices/"+path.Base(at), "../../../devices/"+at)
	for name, value := range map[string]any{"numa_node": node, "vendor": vendor, "class": class} {
		m.write("sys/devices/"+at+"/"+name, value)
	}
}

func (m *machine) gpu(at string, node int) {
	m.plug(at, node, "0x10de", "0x030200")
	m.gpus = append(m.gpus, path.Base(at))
}

func (m *machine) nic(at string, node int, name, link string, rate int) {
	m.plug(at, node, "0x15b3", "0x020700")
	folder := "devices/" + at + "/infiniband/" + name
	m.link("sys/class/infiniband/"+name, "../../"+folder)
	m.link("sys/"+folder+"/device", "../../../"+path.Base(at))
	m.write("sys/"+folder+"/ports/1/link_layer", link)
	m.write("sys/"+folder+"/ports/1/rate", fmt.Sprintf("%d Gb/sec (4X)", rate))
	m.write("sys/"+folder+"/ports/1/state", "4: ACTIVE")
	m.write("sys/devices/"+at+"/infiniband_verbs/uverbs_"+name+"/abi_version", 1)
	m.write("dev/infiniband/uverbs_"+name, "")
}

// choices returns each GPU's ports, as "a+b c d".
func (m *machine) choices() string {
	var all []string
	for _, gpu := range m.gpus {
		names := nearestNICs(m, strings.ToUpper(gpu))
		all = append(all, strings.ReplaceAll(strings.ReplaceAll(strings.Join(names, "+"), "mlx5_", ""), ":1", ""))
	}
	return strings.Join(all, " ")
}

// below returns the folder of a device that is behind a root port and these bridges, given by their buses.
func below(root int, buses ...int) string {
	at := fmt.Sprintf("pci0000:%02x/0000:%02x:01.0", root, root)
	for _, bus := range buses {
		at += fmt.Sprintf("/0000:%02x:00.0", bus)
	}
	return at
}

// dgxH100 has a switch for each GPU and its NIC, and on each socket a card for storage and management.
func dgxH100(fabric string) *machine {
	m := newMachine()
	for i, number := range []int{0, 3, 4, 5, 6, 9, 10, 11} {
		root := 0x15 + 0x18*i
		m.nic(below(root, root+1, root+3), i/4, fmt.Sprint("mlx5_", number), fabric, 400)
		m.gpu(below(root, root+1, root+4, root+6), i/4)
	}
	for i, number := range []int{1, 2, 7, 8} {
		root := 0xe0 + 4*i
		m.nic(below(root, root+1), i/2, fmt.Sprint("mlx5_", number), []string{"InfiniBand", "Ethernet"}[i%2], 200)
	}
	return m
}

func TestEachGPUGetsTheNICsNearestToIt(t *testing.T) {
	t.Run("DGX H100", func(t *testing.T) {
		assert.Equal(t, "0 3 4 5 6 9 10 11", dgxH100("InfiniBand").choices())
		assert.Equal(t, "0 3 4 5 6 9 10 11", dgxH100("Ethernet").choices())
	})
	t.Run("a port is down, so its GPU takes the others of its socket", func(t *testing.T) {
		m := dgxH100("InfiniBand")
		m.write("sys/devices/"+below(0x15, 0x16, 0x18)+"/infiniband/mlx5_0/ports/1/state", "1: DOWN")
		assert.Equal(t, "3+4+5 3 4 5 6 9 10 11", m.choices())
	})
	t.Run("a container has been given one device", func(t *testing.T) {
		m := dgxH100("InfiniBand")
		for name := range m.MapFS {
			if strings.HasPrefix(name, "dev/") && !strings.HasSuffix(name, "mlx5_4") {
				delete(m.MapFS, name)
			}
		}
		assert.Equal(t, "4 4 4 4 4 4 4 4", m.choices())
	})
	t.Run("DGX A100, with two GPUs and two NICs on a switch", func(t *testing.T) {
		m := newMachine()
		for i := range 8 {
			root, own := 0x30*(i/2), 0x30*(i/2)+4+8*(i%2)
			m.gpu(below(root, root+1, own, own+1), i/2)
			m.nic(below(root, root+1, own+2), i/2, fmt.Sprint("mlx5_", i), "InfiniBand", 200)
		}
		m.nic(below(0, 1, 0x20), 0, "mlx5_8", "Ethernet", 200)
		assert.Equal(t, "0 1 2 3 4 5 6 7", m.choices())
	})
	t.Run("a cloud machine that shows no switches", func(t *testing.T) {
		m := newMachine()
		for i := range 8 {
			m.gpu(fmt.Sprintf("VMBUS:00/g%d/pci000%d:00/000%d:00:00.0", i, i+1, i+1), i/4)
			m.nic(fmt.Sprintf("VMBUS:00/n%d/pci010%d:00/010%d:00:00.0", i, i+1, i+1), 1-i/4, fmt.Sprint("mlx5_", i), "InfiniBand", 400)
		}
		assert.Equal(t, "4 5 6 7 0 1 2 3", m.choices())
	})
	t.Run("two GPUs with two NICs each, and a slow one for management", func(t *testing.T) {
		m := newMachine()
		for i := range 4 {
			m.nic(below(0x10*(i+1), 0x10*(i+1)+1), 0, fmt.Sprint("mlx5_", i), "Ethernet", 100)
		}
		m.gpu(below(0x80, 0x81, 0x82), 0)
		m.gpu(below(0x90, 0x91), 0)
		m.nic(below(0x80, 0x81, 0x83), 0, "mlx5_4", "Ethernet", 25)
		assert.Equal(t, "0+1 2+3", m.choices())
	})
}

func TestNearIsOnlyADefault(t *testing.T) {
	m := dgxH100("InfiniBand")
	devices := func(root fs.FS, o options, bindHost string, set map[string]string) string {
		o.Backend = backendUCX
		env, err := ucxEnvironment(o, bindHost, root, func(name string) string { return set[name] })
		require.NoError(t, err)
		return env["UCX_NET_DEVICES"]
	}
	near := options{Near: m.gpus[1]}
	assert.Equal(t, "mlx5_3:1", devices(m, near, "10.0.0.5", nil))
	assert.Equal(t, "lo", devices(m, near, "127.0.0.1", nil))
	assert.Equal(t, "mlx5_9:1", devices(m, options{Near: near.Near, Devices: []string{"mlx5_9:1"}}, "10.0.0.5", nil))
	assert.Empty(t, devices(m, near, "10.0.0.5", map[string]string{"UCX_NET_DEVICES": "mlx5_9:1"}))
	assert.Empty(t, devices(m, near, "10.0.0.5", map[string]string{"UCX_TLS": "rc,tcp"}), "TCP needs its interfaces")
	assert.Empty(t, devices(m, options{Near: near.Near, Params: map[string]string{"device_list": "mlx5_9"}}, "10.0.0.5", nil))
	assert.Empty(t, devices(fstest.MapFS{}, near, "10.0.0.5", nil))
	assert.Empty(t, devices(m, options{Near: "0000:ff:1f.0"}, "10.0.0.5", nil), "a virtual machine may hide the GPU")
}
