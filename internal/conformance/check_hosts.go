package conformance

import (
	"bytes"
	"net"
	"slices"
)

var hostChecks = []Check{
	{Name: "bind-host", run: checkBindHost, Waivable: true,
		Rule: "A plugin listens on no wildcard that it was not given, and does not start on an address that the machine lacks."},
	{Name: "advertise-host", run: checkAdvertiseHost,
		Rule: "Peers reach a plugin at AdvertiseHost, where that is not the address on which it listens."},
	{Name: "host-name", run: checkHostName,
		Rule: "AdvertiseHost may be a name."},
	{Name: "ipv6", run: checkIPv6, Waivable: true,
		Rule: "BindHost and AdvertiseHost may be IPv6 addresses."},
}

func checkBindHost(r *rig) {
	r.bind, _ = newNetwork().newHost()
	r.advertise = r.bind
	n := r.start(r.source("the source", mib))[0]
	for _, at := range n.process().listeners() {
		if at.Addr().IsUnspecified() && (!at.udp || len(n.bound()) == 0) { // beside a bound port, one for UDP may be for dialing
			r.failf("it listens on %s, where BindHost is %s", at, n.bind)
		}
	}
	if len(n.bound()) == 0 {
		return
	}

	r.bind = "192.0.2.1" // reserved for examples
	if nodes, err := r.tryStart(r.Options, n.memory); err == nil && len(nodes[0].bound()) == 0 {
		r.failf("it started with the BindHost %s, and listens on %v", r.bind, nodes[0].process().listeners())
	}
}

// bound returns the ports on which n listens at its BindHost.
func (n *node) bound() []port {
	return slices.DeleteFunc(n.process().listeners(), func(at port) bool { return at.Addr().String() != n.bind })
}

func checkAdvertiseHost(r *rig) {
	reader, source := r.startOnNetwork(mib)
	bound := len(source.bound()) > 0
	reader.dial(source).mustRead()
	accepted := 0
	r.network.change(func() { accepted = r.network.accepted })
	switch {
	case accepted > 0:
	case bound:
		r.failf("the source listens on %s and was to advertise %s, but the reader did not come there", source.bind, source.advertise)
	case bytes.Contains(source.plugin.Address, []byte(loopback)) || bytes.Contains(source.plugin.Address, []byte("localhost")):
		r.failf("the source was to advertise %s, but its address names %s", source.advertise, loopback)
	default:
		r.skipf(ownWay)
	}
}

func checkHostName(r *rig) {
	if ips, _ := net.DefaultResolver.LookupHost(r.ctx, "localhost"); !slices.Contains(ips, loopback) {
		r.skipf("localhost is not %s here", loopback)
	}
	r.advertise = "localhost"
	c := r.pair(8 * mib)
	readAtOnce(route{c, c.reader.all()})
}

func checkIPv6(r *rig) {
	l, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		r.skipf("this machine has no IPv6: %v", err)
	}
	l.Close()
	r.bind = "::1"
	for _, r.advertise = range []string{"::1", "0000:0000:0000:0000:0000:0000:0000:0001"} {
		c := r.pair(8 * mib)
		readAtOnce(route{c, c.reader.all()})
	}
}
