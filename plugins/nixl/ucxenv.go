package nixl

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
)

// ucxEnvironment returns the variables to set before UCX is loaded, given those
// that getenv has and the machine whose /sys and /dev are under root.
func ucxEnvironment(o options, bindHost string, root fs.FS, getenv func(string) string) (map[string]string, error) {
	env := map[string]string{
		// UCX's handlers do not run on Go's signal stack, which turns a fault that
		// Go could report or recover from into a silent death.
		"UCX_ERROR_SIGNALS": "",
		"UCX_DEBUG_SIGNO":   "0",
		// The tables that this prints are the only reliable record of what carries a read.
		"UCX_PROTO_INFO": "y",
	}
	byDefault := func(name, value string) {
		if getenv(name) == "" {
			env[name] = value
		}
	}
	// NIXL connects with its agent locked, so a blocking connect to a host that
	// drops packets would hold up the reads from every other peer.
	byDefault("UCX_TCP_CONN_NB", "y")
	// UCX patches mmap and its kin to keep a cache of registrations. That patching takes most of a start, and so
	// of the recovery from a fence. The cache is of no use to us, since we register memory only once.
	byDefault("UCX_MEM_EVENTS", "n")

	if len(o.Devices) > 0 {
		env["UCX_NET_DEVICES"] = strings.Join(o.Devices, ",")
	} else if addr, err := netip.ParseAddr(bindHost); err == nil && addr.IsLoopback() && !o.RequireRDMA {
		// A host that keeps to loopback must not be opened up by its plugin.
		byDefault("UCX_NET_DEVICES", "lo")
	} else if o.Near != "" && o.Params["device_list"] == "" && !namesTCP(getenv("UCX_TLS")) {
		if nics := nearestNICs(root, o.Near); len(nics) > 0 {
			byDefault("UCX_NET_DEVICES", strings.Join(nics, ","))
		}
	}

	if o.RequireRDMA {
		byDefault("UCX_TLS", "ib")
		for name := range strings.SplitSeq(getenv("UCX_TLS"), ",") {
			if name != "" && !isFabric(name) && !isAccelerator(name) {
				return nil, fmt.Errorf("require_rdma is set, but UCX_TLS=%s lets UCX use more than RDMA: "+
					"unset it, or list only RDMA transports such as rc and dc", getenv("UCX_TLS"))
			}
		}
	}
	// Whoever reaches UCX's TCP port can read and write the arena, and its System V memory is open to
	// the user's whole group. So it gets neither unless the operator names it.
	if tls := cmp.Or(env["UCX_TLS"], getenv("UCX_TLS")); !isList(tls) {
		left := "^sysv"
		if !slices.ContainsFunc(o.Devices, isInterface) {
			left += ",tcp"
		}
		if refused, ok := strings.CutPrefix(tls, "^"); ok {
			left += "," + refused
		}
		env["UCX_TLS"] = left
		// Else UCX needs TCP between two processes of one machine, to notice a peer's death.
		byDefault("UCX_MM_ERROR_HANDLING", "y")
	}
	// With a GPU in the machine, NIXL 1.5 refuses a list that leaves out its memory.
	tls := cmp.Or(env["UCX_TLS"], getenv("UCX_TLS"))
	covers := func(name string) bool {
		return slices.Contains([]string{"cuda", "cuda_copy"}, strings.TrimPrefix(name, `\`))
	}
	if hasNvidiaGPU(root) && isList(tls) && !slices.ContainsFunc(strings.Split(tls, ","), covers) {
		env["UCX_TLS"] = tls + ",cuda_copy"
	}
	return env, nil
}

// isList reports whether a value of UCX_TLS names each transport that it allows.
func isList(tls string) bool {
	return tls != "" && tls[0] != '^' && !slices.Contains(strings.Split(tls, ","), "all")
}

func namesTCP(tls string) bool { return isList(tls) && slices.Contains(strings.Split(tls, ","), "tcp") }

// isInterface reports whether one of UCX's devices is a network interface, which has only TCP. An RDMA
// device comes with a port, as in mlx5_0:1.
func isInterface(device string) bool { return device != "all" && !strings.ContainsAny(device, ":^") }

// hasNvidiaGPU looks at the PCI devices under /sys, as NIXL does.
func hasNvidiaGPU(root fs.FS) bool {
	const nvidia, displayClass = "0x10de", "0x03"
	devices, _ := fs.Glob(root, "sys/bus/pci/devices/*") // the pattern is well formed
	return slices.ContainsFunc(devices, func(device string) bool {
		return readLine(root, device, "vendor") == nvidia && strings.HasPrefix(readLine(root, device, "class"), displayClass)
	})
}

// family returns the first word of a UCX transport's name: rc for rc_mlx5.
func family(transport string) string {
	name, _, _ := strings.Cut(strings.TrimPrefix(transport, `\`), "_")
	name, _, _ = strings.Cut(name, ":")
	return name
}

// isFabric reports whether a UCX transport, or an alias, runs on an RDMA device.
func isFabric(transport string) bool {
	return slices.Contains([]string{"ib", "rc", "dc", "ud", "srd"}, family(transport))
}

// isAccelerator reports whether a UCX transport is for device memory only, and
// so can never carry a read between two arenas.
func isAccelerator(transport string) bool {
	return slices.Contains([]string{"cuda", "gdr", "rocm", "ze"}, family(transport))
}

// isCopied reports whether a UCX transport's bytes are stored by UCX itself, on
// one of this process's threads.
func isCopied(transport string) bool {
	return slices.Contains([]string{"tcp", "cma", "sysv", "posix", "self"}, transport)
}
