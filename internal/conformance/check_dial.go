package conformance

import (
	"bytes"
	"fmt"
	"slices"
	"syscall"
	"time"
)

var dialChecks = []Check{
	{Name: "two-connections", run: checkTwoConnections,
		Rule: "Two connections to one peer can be dialed at once, and closing one leaves the other working."},
	{Name: "dial-cancel", run: checkDialCancel,
		Rule: "A dial to a frozen peer ends when the host hangs up, and other dials to that peer go on."},
	{Name: "garbage-address", run: checkGarbageAddress,
		Rule: "A garbage address fails the dial or the first read. Neither it nor one that is cut short does other harm."},
	{Name: "stale-address", run: checkStaleAddress,
		Rule: "The address of a dead plugin fails the dial or the first read, and never leads to its successor."},
}

func checkTwoConnections(r *rig) {
	nodes := r.start(r.sink("the reader", 2*mib), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]
	first, second := reader.startDial(source, source.plugin.Address), reader.startDial(source, source.plugin.Address)
	readAtOnce(route{first, span{0, mib}}, route{second, span{mib, 2 * mib}})
	first.hangUp()
	reader.settleDown() // nothing answers a hangup
	source.settleDown()
	second.mustRead()
}

func checkDialCancel(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the source", mib))
	reader, source := nodes[0], nodes[1]
	source.freeze()
	began := time.Now()
	var dials []*conn
	for range 3 {
		dials = append(dials, reader.startDial(source, source.plugin.Address))
		reader.settleDown()
	}
	dials[2].cancelDial() // which may be waiting for the first
	dials[0].cancelDial()
	source.thaw()
	if r.await(dials[1].done, "the answer to "+dials[1].String()); dials[1].err == nil || !r.isLate(began, dials[1].err) {
		dials[1].mustConnect()
		dials[1].mustRead()
	}
	reader.dial(source).mustRead()
}

// cancelDial hangs up on a dial in progress, which the plugin must then answer, and sooner than a
// timeout of its own would. The pings show that it has run meanwhile.
func (c *conn) cancelDial() {
	const looks = 20
	c.hangUp()
	limit := min(c.rig.Grace, noticeTime)
	for range looks {
		if c.reader.ping(); c.rig.within(limit/looks, c.done, "the answer to "+c.String()) {
			return
		}
	}
	c.rig.failf("%s was still unanswered %s after the hangup", c, limit)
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
	for _, text := range []string{"{}", "[]", "null", `""`, "0", "-1", ":", "::", "|", "||", "/", ",", " ", "\n", "%s"} {
		reader = r.expectUnreadable(reader.startDial(source, []byte(text)), fmt.Sprintf("the address %q", text))
	}

	// An address that is cut short may still be good. A cut within a number could name another port.
	address := source.plugin.Address
	ends := r.rand.Perm(valid)
	r.repeatExactly(min(valid, 200), func(i int) {
		if ends[i] == 0 || isDigit(address[ends[i]-1]) && isDigit(address[ends[i]]) {
			return
		}
		c := reader.startDial(source, address[:ends[i]])
		if !r.within(noticeTime, c.done, c.String()) {
			c.cancelDial()
		} else if c.err == nil && c.mayRead() {
			reader = reader.restart()
		}
		c.hangUp()
	})
	reader.dial(source).mustRead()
}

func isDigit(b byte) bool { return '0' <= b && b <= '9' }

func checkStaleAddress(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the dead source", mib))
	reader, dead := nodes[0], nodes[1]
	dead.killAndReserve()
	successor := r.start(r.source("the successor", mib))[0]
	reader = r.expectUnreadable(reader.startDial(dead, dead.plugin.Address), "a dead plugin's address")
	reader.dial(successor).mustRead()
}

// killAndReserve kills n and binds its ports without listening, so that no other program gets one
// and is then dialed.
func (n *node) killAndReserve() {
	r, listened := n.rig, n.process().listeners()
	n.kill()
	for _, at := range listened {
		kind := map[bool]int{false: syscall.SOCK_STREAM, true: syscall.SOCK_DGRAM}[at.udp]
		fd, err := syscall.Socket(syscall.AF_INET, kind|syscall.SOCK_CLOEXEC, 0)
		r.must(err)
		r.cleanups = append(r.cleanups, func() { syscall.Close(fd) })
		// This also fails if a connection of the plugin's lingers there, which holds the port as well.
		own := &syscall.SockaddrInet4{Port: int(at.Port()), Addr: [4]byte{127, 0, 0, 1}}
		if err = syscall.Bind(fd, own); err == nil && at.udp {
			r.must(syscall.Connect(fd, own)) // so that to anyone else the port is closed
		}
		if err != nil && slices.Contains(listeners(func(string) bool { return true }), at) {
			r.skipf("another program has taken the dead plugin's port %d", at.Port())
		}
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
