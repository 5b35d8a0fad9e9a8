package stream

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

const (
	maxAddress   = 16 << 10
	maxEndpoints = 32
)

// An address is sent as JSON, so that fields can be added within a version.
type address struct {
	Version   int      `json:"version"`
	Network   int      `json:"network,omitempty"` // Network.Version
	Endpoints []string `json:"endpoints"`         // host:port, one for each interface
	Key       []byte   `json:"key"`
}

func (t *transport) parseAddress(data []byte) (a address, err error) {
	switch {
	case len(data) > maxAddress || json.Unmarshal(data, &a) != nil:
		return a, fmt.Errorf("its address is not the %s plugin's", t.name)
	case a.Version != version:
		return a, fmt.Errorf("it speaks version %d of the %s protocol, and this plugin version %d", a.Version, t.name, version)
	case a.Network != t.network.Version:
		return a, fmt.Errorf("its %s network is of version %d, and ours of version %d", t.name, a.Network, t.network.Version)
	case len(a.Endpoints) == 0 || len(a.Endpoints) > maxEndpoints || len(a.Key) != len(gate.Key{}):
		return a, fmt.Errorf("its address needs a key and from 1 to %d endpoints", maxEndpoints)
	}
	for _, e := range a.Endpoints {
		if host, _, err := net.SplitHostPort(e); err != nil || host == "" {
			return a, fmt.Errorf("its endpoint %q is not a host and a port", e)
		}
	}
	return a, nil
}

// interfaceIP returns the IP address to serve on for an item of the option interfaces, which is
// such an address or an interface's name.
func interfaceIP(name string) (string, error) {
	if ip, err := netip.ParseAddr(name); err == nil {
		if ip.IsUnspecified() {
			return "", fmt.Errorf("peers cannot dial the wildcard %s: list the interfaces themselves", name)
		}
		return name, nil
	}
	nic, err := net.InterfaceByName(name)
	if err != nil {
		return "", fmt.Errorf("%q is neither an IP address nor one of this machine's interfaces (%s)", name, interfaceNames())
	}
	addrs, err := nic.Addrs()
	if err != nil {
		return "", err
	}
	for _, a := range addrs { // the kernel lists IPv4 first
		if n, ok := a.(*net.IPNet); ok && !n.IP.IsLinkLocalUnicast() {
			return n.IP.String(), nil
		}
	}
	return "", fmt.Errorf("%s has no IP address that peers could dial", name)
}

// caveat says why an endpoint's host means something else to other machines, or returns "".
func caveat(host string) string {
	switch ip, _ := netip.ParseAddr(host); {
	case ip.Unmap().IsLoopback():
		return "is loopback, which no other machine can reach"
	case ip.Is6() && !ip.Is4In6() && ip.IsLinkLocalUnicast():
		return "is link-local, so it works only for a peer whose own interface on that link has the same name: use a routable address"
	}
	return ""
}

func interfaceNames() string {
	nics, _ := net.Interfaces() // only a hint in an error
	var names []string
	for _, nic := range nics {
		names = append(names, nic.Name)
	}
	return strings.Join(names, ", ")
}
