package doctor

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/host"
)

type rdmaPort struct{ name, state, link, rate string }

// rdmaPorts lists the ports of the RDMA devices that sysfs shows under root.
func rdmaPorts(root fs.FS) (ports []rdmaPort) {
	folders, _ := fs.Glob(root, "sys/class/infiniband/*/ports/*") // the pattern is valid
	for _, folder := range folders {
		read := func(name string) string {
			text, _ := fs.ReadFile(root, path.Join(folder, name)) // not every driver has every file
			return strings.TrimSpace(string(text))
		}
		_, state, _ := strings.Cut(read("state"), ": ") // "4: ACTIVE"
		device := path.Base(path.Dir(path.Dir(folder)))
		ports = append(ports, rdmaPort{device + ":" + path.Base(folder), state, read("link_layer"), read("rate")})
	}
	return ports
}

func rdma(root fs.FS, ports []rdmaPort, wanted bool) Check {
	described, active := make([]string, len(ports)), false
	for i, p := range ports {
		described[i] = fmt.Sprintf("%s is %s (%s, %s)", p.name, p.state, p.link, p.rate)
		active = active || p.state == "ACTIVE"
	}
	all := strings.Join(described, "; ")
	nodes, _ := fs.Glob(root, "dev/infiniband/uverbs*")

	switch {
	case !wanted && len(ports) == 0:
		return finding(Skip, "there is no device, and no transport here uses one")
	case !wanted && active && len(nodes) > 0: // a container sees the machine's devices without having them
		return finding(Warn, "other machines are reached over tcp, though %s", all).withFix("install NIXL, and list nixl before tcp in transports")
	case !wanted:
		return finding(Skip, "no transport here uses the devices, as nixl would: %s", all)
	case len(ports) == 0:
		return finding(Warn, "there is no device, so no transport can use RDMA").withFix(
			"if the machine has an adapter, load its driver; a container also needs the device passed in")
	case !active:
		return finding(Warn, "no port is active: %s", all).withFix("check the cable and the link, and on InfiniBand the subnet manager")
	case len(nodes) == 0:
		return finding(Warn, "/dev/infiniband has no uverbs device, though %s", all).withFix(
			"load the module ib_uverbs, or pass /dev/infiniband into the container")
	}
	return finding(Pass, "%s", all)
}

// mayUseRDMA holds for nixl, and for a vendor's plugin.
func mayUseRDMA(t host.Transport) bool { return t.Name != "shm" && t.Name != "tcp" }

var deviceName = regexp.MustCompile(`[\w.-]+`)

// devicesUsed returns the most devices that one of the transports may use: all, unless its option
// devices or UCX_NET_DEVICES picks some. With the option near it is seldom more than one.
func devicesUsed(transports []host.Transport, ports []rdmaPort) (most int) {
	for _, t := range transports {
		picked := cmp.Or(t.Options["devices"], t.Env["UCX_NET_DEVICES"], os.Getenv("UCX_NET_DEVICES"), "all")
		used := map[string]bool{}
		for _, p := range ports {
			device, _, _ := strings.Cut(p.name, ":")
			if listed := slices.Contains(deviceName.FindAllString(picked, -1), device); mayUseRDMA(t) && (picked == "all" || listed != (picked[0] == '^')) {
				used[device] = true
			}
		}
		count := len(used)
		if picked == "all" && t.Options["near"] != "" {
			count = min(count, 1)
		}
		most = max(most, count)
	}
	return most
}
