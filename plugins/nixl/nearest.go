package nixl

import (
	"cmp"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A place is where a device is plugged in.
type place struct {
	path []string // its folder under /sys/devices: the root complex, then each bridge on the way
	node string   // its NUMA node
}

// A nic is an active port of an RDMA device.
type nic struct {
	place
	name, link string // such as mlx5_0:1 and InfiniBand
	rate       float64
}

// nearestNICs returns the RDMA ports that the GPU at a PCI address should use, or none if sysfs does not show both.
//
// Left to itself, UCX takes the first two of the fastest devices, so that all ranks of a machine would share those.
// Here a GPU gets the ports with which it shares the longest PCI path, or else its NUMA node. GPUs that have the
// same ones nearest divide them among themselves.
func nearestNICs(root fs.FS, gpu string) []string {
	const pci = "sys/bus/pci/devices"
	nics := fabricOf(activeNICs(root))
	own := path.Join(pci, strings.ToLower(gpu))
	kindOf := func(device string) string { return readLine(root, device, "vendor") + readLine(root, device, "class") }
	if len(nics) == 0 || kindOf(own) == "" {
		return nil
	}
	nearestTo := func(device string) []string { return nearest(nics, placeOf(root, device, device)) }
	ours := nearestTo(own)

	sharing, _ := fs.Glob(root, pci+"/*") // the pattern is well formed
	sharing = slices.DeleteFunc(sharing, func(device string) bool {
		return kindOf(device) != kindOf(own) || !slices.Equal(nearestTo(device), ours)
	})
	i := slices.Index(sharing, own)
	first := i * len(ours) / len(sharing)
	return ours[first:max(first+1, (i+1)*len(ours)/len(sharing))]
}

// activeNICs leaves out a device that a container has not been given, which sysfs shows all the same.
func activeNICs(root fs.FS) (nics []nic) {
	ports, _ := fs.Glob(root, "sys/class/infiniband/*/ports/*") // the patterns are well formed
	for _, port := range ports {
		device := path.Dir(path.Dir(port))
		verbs, _ := fs.Glob(root, device+"/device/infiniband_verbs/uverbs*")
		isGiven := slices.ContainsFunc(verbs, func(name string) bool {
			_, err := fs.Stat(root, "dev/infiniband/"+path.Base(name))
			return err == nil
		})
		if !isGiven || !strings.HasSuffix(readLine(root, port, "state"), ": ACTIVE") {
			continue
		}
		number, _, _ := strings.Cut(readLine(root, port, "rate"), " ") // "400 Gb/sec (4X NDR)"
		rate, _ := strconv.ParseFloat(number, 64)                      // an unknown rate counts as the slowest
		name := path.Base(device) + ":" + path.Base(port)
		nics = append(nics, nic{placeOf(root, device, device+"/device"), name, readLine(root, port, "link_layer"), rate})
	}
	return nics
}

// fabricOf leaves out the ports for storage and management, which may not reach the peers' fabric. The fabric is
// taken to have the kind of link and the rate that add up to the most bandwidth. Faster ports of that kind count too.
func fabricOf(nics []nic) []nic {
	type kind struct {
		link string
		rate float64
	}
	bandwidth, most := map[kind]float64{}, kind{}
	for _, n := range nics {
		k := kind{n.link, n.rate}
		if bandwidth[k] += n.rate; bandwidth[k] >= bandwidth[most] {
			most = k
		}
	}
	return slices.DeleteFunc(nics, func(n nic) bool { return n.link != most.link || n.rate < most.rate })
}

func nearest(nics []nic, to place) (names []string) {
	closeness := func(n nic) (score int) {
		for i := range min(len(n.path), len(to.path)) {
			if n.path[i] != to.path[i] {
				break
			}
			score += 2
		}
		if n.node == to.node {
			score++
		}
		return score
	}
	best := closeness(slices.MaxFunc(nics, func(a, b nic) int { return cmp.Compare(closeness(a), closeness(b)) }))
	for _, n := range nics {
		if closeness(n) == best {
			names = append(names, n.name)
		}
	}
	return names
}

// placeOf follows link into /sys/devices, and reads the NUMA node of the PCI device.
func placeOf(root fs.FS, link, device string) place {
	target, _ := fs.ReadLink(root, link) // a device whose place is unknown is near to nothing
	_, below, _ := strings.Cut(target, "devices/")
	return place{strings.Split(below, "/"), readLine(root, device, "numa_node")}
}

// readLine returns "" for a file that is not there, since not every driver has every one.
func readLine(root fs.FS, folder, name string) string {
	text, _ := fs.ReadFile(root, path.Join(folder, name))
	return strings.TrimSpace(string(text))
}
