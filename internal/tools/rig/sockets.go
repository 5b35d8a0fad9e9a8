package rig

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A tcpSocket is our own descriptor for a socket of another process.
type tcpSocket struct {
	fd          int
	local, peer netip.AddrPort
	listens     bool
}

// eachTCPSocket borrows the TCP sockets of a process that we have started. That takes Linux 5.6, and
// the right to trace it, which a parent has unless a sandbox takes it away.
func eachTCPSocket(p *os.Process, visit func(tcpSocket)) (err error) {
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.Pid))
	if err != nil {
		return err
	}
	handleErr := p.WithHandle(func(pidfd uintptr) {
		for _, entry := range entries {
			theirs, _ := strconv.Atoi(entry.Name()) // every name there is a number
			fd, getErr := unix.PidfdGetfd(int(pidfd), theirs, 0)
			if errors.Is(getErr, unix.EBADF) {
				continue // closed since
			} else if getErr != nil {
				err = fmt.Errorf("borrowing a child's socket with pidfd_getfd: %w", getErr)
				return
			}
			// A Go program's listeners are multipath TCP, where the kernel has that.
			if protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_MPTCP {
				listens, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN) // every socket has this option
				visit(tcpSocket{fd, addrPort(unix.Getsockname(fd)), addrPort(unix.Getpeername(fd)), listens != 0})
			}
			unix.Close(fd)
		}
	})
	return errors.Join(handleErr, err)
}

func addrPort(address unix.Sockaddr, _ error) netip.AddrPort {
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), uint16(a.Port))
	}
	return netip.AddrPort{}
}

// Ports returns the TCP addresses on which a child listens.
func Ports(p *os.Process) (all []net.Addr, err error) {
	err = eachTCPSocket(p, func(s tcpSocket) {
		if s.listens {
			all = append(all, net.TCPAddrFromAddrPort(s.local))
		}
	})
	return all, err
}

// Choke makes a child's TCP ports like a path that drops large packets: new connections carry a handshake, and
// then no more. The kernel sends a connection's first ten segments whatever its pace, so we make those tiny and
// the pace glacial. It fails if the child has no port, or one of multipath TCP, which cannot be paced.
func Choke(p *os.Process) error {
	var results []error
	err := eachTCPSocket(p, func(s tcpSocket) {
		if s.listens {
			results = append(results,
				unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG, 200),
				unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE, 1))
		}
	})
	if err == nil && results == nil {
		return errors.New("the plugin listens on no TCP port")
	}
	return errors.Join(append(results, err)...)
}

// Reset breaks the TCP connections between two children, and no others, as a middlebox would: both
// ends get ECONNRESET. It fails if there are none.
func Reset(a, b *os.Process) error {
	var ends [][2]netip.AddrPort
	if err := eachTCPSocket(b, func(s tcpSocket) { ends = append(ends, [2]netip.AddrPort{s.peer, s.local}) }); err != nil {
		return err
	}
	reset := 0
	err := eachTCPSocket(a, func(s tcpSocket) {
		if s.peer.IsValid() && slices.Contains(ends, [2]netip.AddrPort{s.local, s.peer}) && disconnect(s.fd) {
			reset++
		}
	})
	if err == nil && reset == 0 {
		return errors.New("the two processes have no TCP connection")
	}
	return err
}

// disconnect connects a socket to no address, which sends its peer a reset. x/sys has no type for that.
func disconnect(fd int) bool {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	return errno == 0
}
