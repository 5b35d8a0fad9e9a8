package gate

import (
	"net"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxUnproven = 256

	// A connection may be closed to make room after silentGrace if it looks like a stranger's, and after
	// longGrace in any case. A few hundred TLS handshakes at once take longer than silentGrace.
	silentGrace = 250 * time.Millisecond
	longGrace   = 2 * time.Second
)

// unproven is the connections of a server whose proofs are under way.
type unproven struct {
	all       []*candidate // oldest first
	lastProof time.Time
}

type candidate struct {
	conn     net.Conn
	admitted time.Time
	spoke    bool
}

func (u *unproven) add(c net.Conn) { u.all = append(u.all, &candidate{conn: c, admitted: time.Now()}) }

func (u *unproven) remove(c net.Conn, proven bool) {
	if u.all = slices.DeleteFunc(u.all, func(other *candidate) bool { return other.conn == c }); proven {
		u.lastProof = time.Now()
	}
}

// closeOverdue closes the oldest connection that has had its grace, and reports whether there was one.
func (u *unproven) closeOverdue() bool {
	stuck := time.Since(u.lastProof) >= silentGrace
	for _, c := range u.all {
		if age := time.Since(c.admitted); age >= longGrace || stuck && age >= silentGrace && !c.hasSpoken() {
			c.conn.Close()
			u.remove(c.conn, false)
			return true
		}
	}
	return false
}

// hasSpoken asks the kernel whether a byte has come. It knows that only of TCP.
func (c *candidate) hasSpoken() bool {
	if conn, ok := c.conn.(syscall.Conn); ok && !c.spoke {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { // a connection that is closed is as good as silent
				info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
				c.spoke = err == nil && info.Bytes_received > 0
			})
		}
	}
	return c.spoke
}
