package conformance

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/proofs"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

var portChecks = []Check{
	{Name: "strangers", run: checkStrangers, Waivable: true,
		Rule: "Strangers who say nothing or nonsense at a plugin's port hold up no peer, and leave nothing behind."},
	{Name: "descriptors", run: checkDescriptors, Waivable: true,
		Rule: "A plugin that has no free descriptor for a moment does not spin, does not call its peer gone for that, and works again afterwards."},
}

// doors returns the places on loopback at which n takes connections or datagrams.
func (n *node) doors() (doors []net.Addr) {
	for _, at := range n.process().listeners() {
		if at.Addr().IsUnspecified() {
			at.AddrPort = netip.AddrPortFrom(netip.MustParseAddr(loopback), at.Port())
		}
		if at.Addr().IsLoopback() {
			doors = append(doors, at.addr())
		}
	}
	for _, at := range n.process().unixListeners() {
		doors = append(doors, at)
	}
	return doors
}

func (n *node) mustHaveDoors() []net.Addr {
	doors := n.doors()
	if len(doors) == 0 {
		n.rig.skipf("it listens neither on loopback nor on an abstract unix socket")
	}
	return doors
}

// knock connects to a plugin as a stranger, until the check ends at the latest.
func (r *rig) knock(door net.Addr) net.Conn {
	c, err := (&net.Dialer{Timeout: r.Timeout}).DialContext(r.ctx, door.Network(), door.String())
	if err != nil {
		r.failf("a plugin takes no more connections: %v", err)
	}
	r.cleanups = append(r.cleanups, func() { c.Close() })
	return c
}

func checkStrangers(r *rig) {
	r.delayCollections()
	nodes := r.start(r.sink("the reader", 8*mib), r.source("the source", 8*mib))
	reader, source := nodes[0], nodes[1]
	doors := source.mustHaveDoors()
	before := reader.dial(source)

	var silent []net.Conn
	for i := range plenty {
		c := r.knock(doors[i%len(doors)])
		if silent = append(silent, c); i%4 == 0 {
			_, _ = c.Write([]byte{1}) // it may have been sent away already
		}
	}
	r.expectUnblocked(reader, source, fmt.Sprint(plenty, " strangers were silent at its port"))
	for _, c := range silent {
		c.Close()
	}

	nonsense := [][]byte{nil, {0}, []byte("GET / HTTP/1.1\r\nHost: kvhaul\r\n\r\n"), make([]byte, 4*kib),
		bytes.Repeat([]byte{0xff}, 4*kib), bytes.Repeat([]byte{0x7f}, 4*kib), newPattern(r.rand)[:4*kib]}
	r.expectNoLeak("strangers", plenty, []*node{source}, func(i int) {
		c := r.knock(doors[i%len(doors)])
		defer c.Close()
		said := nonsense[i%len(nonsense)]
		_, _ = c.Write(said) // likewise
		if len(said) > 1 {
			r.must(c.SetReadDeadline(time.Now().Add(time.Millisecond)))
			_, _ = io.Copy(io.Discard, c) // gives it time to read, and ends in any way
		}
	})
	before.mustRead()
	reader.dial(source).mustRead()
}

func checkDescriptors(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]
	for _, n := range []*node{source, source, reader} { // only the first time is there no idle connection to close
		r.during = "when " + n.String() + " had been out of descriptors"
		doors := n.doors()
		restore := n.exhaustDescriptors()
		for _, door := range doors {
			r.knock(door)
		}
		c := reader.startDial(source, source.plugin.Address)
		r.within(watchTime/3, c.done, c.String())
		r.expectIdle(n)
		r.within(time.Second, c.done, c.String()) // by then a gate has turned it away
		restore()
		c.cancelDial()
		r.expectNotUnreachable(c, "for want of a descriptor")
		if said := c.err.GetMessage(); c.err.GetKind() == pluginpb.Error_KIND_PEER_GONE &&
			(strings.Contains(said, syscall.EMFILE.Error()) || strings.Contains(said, proofs.TurnedAway)) {
			r.failf("%s knew that it failed for want of a descriptor, and called that ErrPeerGone: %s", c, safelog.Text(said))
		}
		reader.dial(source).mustRead()
	}
}

// exhaustDescriptors lowers n's limit to its lowest free descriptor.
func (n *node) exhaustDescriptors() (restore func()) {
	var was unix.Rlimit
	if err := unix.Prlimit(n.plugin.PID(), unix.RLIMIT_NOFILE, nil, &was); err != nil {
		n.rig.skipf("the plugin's limits cannot be changed here: %v", err)
	}
	limit := unix.Rlimit{Max: was.Max}
	for ; ; limit.Cur++ {
		if _, err := os.Lstat(fmt.Sprintf("/proc/%d/fd/%d", n.plugin.PID(), limit.Cur)); err != nil {
			break
		}
	}
	n.rig.must(unix.Prlimit(n.plugin.PID(), unix.RLIMIT_NOFILE, &limit, nil))
	return func() { n.rig.must(unix.Prlimit(n.plugin.PID(), unix.RLIMIT_NOFILE, &was, nil)) }
}
