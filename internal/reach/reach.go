// Package reach tells what an address means to a peer on another machine.
package reach

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// lookupTimeout bounds what a warning may add to a start. The hosts file, which is where a name
// becomes loopback, answers at once.
const lookupTimeout = 500 * time.Millisecond

// LinkLocal says what is wrong with an address for which [NeedsZone] holds.
const LinkLocal = "link-local: it works only for a peer whose own interface on that link has the same name"

// Warnings returns the reasons why peers on other machines would not reach a host with this listen and
// advertise, which it resolves on this machine. An address that plainly says loopback gets no warning.
func Warnings(ctx context.Context, listen, advertise string) (warnings []string) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	warn := func(key, value, format string, args ...any) {
		warnings = append(warnings, fmt.Sprintf("%s is %q, ", key, value)+fmt.Sprintf(format, args...))
	}
	const linkLocal = "and %s is " + LinkLocal

	listenHost := HostOf(listen)
	bound := resolve(ctx, listenHost)
	if bound.IsLoopback() && !saysLoopback(listenHost) {
		warn("listen", listen, "which is the loopback address %s here (see /etc/hosts): no other machine can connect", bound)
	}
	if advertise == "" {
		if NeedsZone(bound) {
			warn("listen", listen, linkLocal, bound)
		}
		return warnings
	}

	advertiseHost := HostOf(advertise)
	switch told := resolve(ctx, advertiseHost); {
	case NeedsZone(told) && told.Zone() == "":
		warn("advertise", advertise, "and %s is link-local: no peer can dial it without the name of an interface", told)
	case NeedsZone(told):
		warn("advertise", advertise, linkLocal, told)
	case saysLoopback(advertiseHost) && !bound.IsLoopback():
		warn("advertise", advertise, "which is loopback: a peer on another machine would dial itself")
	case told.IsLoopback() && !saysLoopback(advertiseHost):
		warn("advertise", advertise, "which is the loopback address %s here (see /etc/hosts): a peer on another machine "+
			"that resolves it likewise would dial itself", told)
	case told.IsValid() && !told.IsLoopback() && saysLoopback(listenHost):
		warn("listen", listen, "which is loopback, but advertise is %q: no other machine can connect, except through a proxy", advertise)
	}
	return warnings
}

// NeedlessSecret returns a warning for a host that has a secret, and so is probably meant for other machines, if it
// keeps to loopback.
func NeedlessSecret(listen, advertise string) []string {
	if advertise != "" || !saysLoopback(HostOf(listen)) {
		return nil
	}
	return []string{fmt.Sprintf("there is a secret, but listen is %q, which is loopback: no other machine can connect", listen)}
}

// Bound returns the listener's address. A link-local one needs its zone, which Linux leaves
// out where the listener is of multipath TCP, as Go's are.
func Bound(ctx context.Context, l net.Listener, listen string) *net.TCPAddr {
	bound := *l.Addr().(*net.TCPAddr)
	if NeedsZone(bound.AddrPort().Addr().Unmap()) && bound.Zone == "" {
		bound.Zone = resolve(ctx, HostOf(listen)).Zone()
	}
	return &bound
}

// resolve returns the address that net.Listen would choose for host, or an invalid one.
func resolve(ctx context.Context, host string) netip.Addr {
	if ip, err := netip.ParseAddr(host); err == nil || host == "" {
		return ip.Unmap()
	}
	found, _ := net.DefaultResolver.LookupIPAddr(ctx, host) // only peers need to know the name
	if len(found) == 0 {
		return netip.Addr{}
	}
	chosen := found[max(slices.IndexFunc(found, func(a net.IPAddr) bool { return a.IP.To4() != nil }), 0)]
	ip, _ := netip.AddrFromSlice(chosen.IP)
	return ip.Unmap().WithZone(chosen.Zone)
}

// saysLoopback reports whether host is loopback on every machine, as whoever wrote it knows.
func saysLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	name := strings.ToLower(strings.TrimSuffix(host, "."))
	return ip.Unmap().IsLoopback() || strings.HasSuffix(name, ".localhost") ||
		slices.Contains([]string{"localhost", "localhost.localdomain", "localhost6", "ip6-localhost", "ip6-loopback"}, name)
}

// NeedsZone reports whether ip can be dialled only with the name of an interface.
func NeedsZone(ip netip.Addr) bool { return ip.Unmap().Is6() && ip.IsLinkLocalUnicast() }

// HostOf returns the host of an address that may have a port.
func HostOf(address string) string {
	if name, _, err := net.SplitHostPort(address); err == nil {
		return name
	}
	return strings.Trim(address, "[]")
}
