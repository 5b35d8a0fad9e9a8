package conformance

import (
	"bytes"
	"fmt"
	"slices"
	"syscall"
)

var dialChecks = []Check{
	{Name: "two-connections", run: checkTwoConnections,
		Rule: "Two connections to one peer can be dialed at once, and closing one leaves the other working."},
	{Name: "dial-cancel", run: checkDialCancel,
		Rule: "A dial to a frozen peer ends when the host hangs up."},
	{Name: "garbage-address", run: checkGarbageAddress,
		Rule: "A garbage address fails the dial or the first read, and does no other harm."},
	{Name: "stale-address", run: checkStaleAddress,
		Rule: "The address of a dead plugin fails the dial or the first read, and never leads to its successor."},
}

func checkTwoConnections(r *rig) {
	nodes := r.start(r.sink("the reader", 2*mib), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]
	first, second := reader.startDial(source, source.plugin.Address), reader.startDial(source, source.plugin.Address)
	readAtOnce(route{first, span{0, mib}}, route{second, span{mib, 2 * mib}})
	first.hangUp()
	reader.ping()
	r.pause(watchTime / 3) // nothing answers a hangup
	reader.ping()
	second.mustRead()
}

func checkDialCancel(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]
	source.freeze()
	c := reader.startDial(source, source.plugin.Address)
	reader.ping()
	r.within(watchTime/3, c.done, c.String()) // time to get stuck
	c.cancelDial()
	source.thaw()
	reader.dial(source).mustRead()
}

// cancelDial hangs up on a dial in progress, which the plugin must then answer.
func (c *conn) cancelDial() {
	c.hangUp()
	if !c.rig.within(c.rig.Grace, c.done, "the answer to "+c.String()) {
		c.rig.failf("%s was still unanswered %s after the hangup", c, c.rig.Grace)
	}
}

func checkGarbageAddress(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]

	// Random bytes, or a damaged real address, could name someone's real host or port. All zeros or
	// all ones cannot: as text they are no name, and as numbers they are port 0 or not a unicast address.
	valid := len(source.plugin.Address)
	for _, size := range []int{0, 1, 7, valid, 256 * kib} {
		for _, b := range []byte{0x00, 0xff} {
			garbage := bytes.Repeat([]byte{b}, size)
			if !bytes.Equal(garbage, source.plugin.Address) {
				reader = r.expectUnreadable(reader.startDial(source, garbage), fmt.Sprintf("an address of %d times %#02x", size, b))
			}
		}
	}
	reader.dial(source).mustRead()
}

func checkStaleAddress(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the dead source", mib))
	reader, dead := nodes[0], nodes[1]
	ports := listeningPorts(dead.process().sockets())
	dead.kill()
	for _, port := range ports {
		r.reserve(port)
	}
	successor := r.start(r.source("the successor", mib))[0]
	reader = r.expectUnreadable(reader.startDial(dead, dead.plugin.Address), "a dead plugin's address")
	reader.dial(successor).mustRead()
}

// reserve binds a dead plugin's port without listening, so that no other program gets the port and
// is then dialed.
func (r *rig) reserve(port int) {
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	r.must(err)
	r.cleanups = append(r.cleanups, func() { syscall.Close(fd) })
	// This also fails if a connection of the plugin's lingers there, which holds the port as well.
	err = syscall.Bind(fd, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}})
	if err != nil && slices.Contains(listeningPorts(func(string) bool { return true }), port) {
		r.skipf("another program has taken the dead plugin's port %d", port)
	}
}

// expectUnreadable fails if bytes can be read through c. It returns c's reader, or its replacement
// if it had to be fenced.
func (r *rig) expectUnreadable(c *conn, address string) *node {
	if !r.within(noticeTime, c.done, "a dial to "+address) {
		c.cancelDial()
		return c.reader
	}
	if c.err != nil {
		return c.reader
	}

	// Some backends connect only when they first read.
	d := c.fill(span{0, 256 * kib})
	if r.answered(noticeTime, d) && d.ok() {
		r.failf("a read from %s was reported ok", address)
	}
	if r.cancel(d) {
		return c.reader.restart()
	}
	c.hangUp()
	return c.reader
}
