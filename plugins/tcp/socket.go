package tcp

import (
	"io"
	"net"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A socket is a connection with vectored I/O that allocates nothing. One goroutine uses it at a
// time, and another may close it.
type socket struct {
	net.Conn
	raw      syscall.RawConn
	patience time.Duration // for each batch that is sent; zero for no limit

	// The transfer under way, kept here so that step needs no closure of its own.
	step func(fd uintptr) bool
	trap uintptr
	left []unix.Iovec
	err  error
}

// A vector is room for a batch in the kernel's terms.
type vector [batchPieces]unix.Iovec

func newSocket(c net.Conn) (*socket, error) {
	raw, err := c.(syscall.Conn).SyscallConn()
	s := &socket{Conn: c, raw: raw}
	s.step = s.advance
	return s, err
}

// transfer sends or fills all of pieces, none of which is empty.
func (s *socket) transfer(sending bool, room *vector, pieces ...[]byte) error {
	for i, p := range pieces {
		room[i].Base = &p[0]
		room[i].SetLen(len(p))
	}
	s.left, s.err = room[:len(pieces)], nil
	var err error
	if sending {
		if s.patience > 0 {
			if err := s.SetWriteDeadline(time.Now().Add(s.patience)); err != nil {
				return err
			}
		}
		s.trap = unix.SYS_WRITEV
		err = s.raw.Write(s.step)
	} else {
		s.trap = unix.SYS_READV
		err = s.raw.Read(s.step)
	}
	if err != nil {
		return err
	}
	return s.err
}

// advance moves bytes until the transfer is over, or returns false to wait for the socket.
func (s *socket) advance(fd uintptr) (over bool) {
	for len(s.left) > 0 && s.err == nil {
		n, _, errno := unix.Syscall(s.trap, fd, uintptr(unsafe.Pointer(&s.left[0])), uintptr(len(s.left)))
		switch {
		case errno == unix.EAGAIN:
			return false
		case errno == unix.EINTR:
		case errno != 0:
			s.err = os.NewSyscallError("moving data", errno)
		case n == 0:
			s.err = io.ErrUnexpectedEOF
		default:
			s.consume(uint64(n))
		}
	}
	return true
}

func (s *socket) consume(n uint64) {
	for n > 0 && n >= s.left[0].Len {
		n -= s.left[0].Len
		s.left = s.left[1:]
	}
	if n > 0 {
		s.left[0].Base = (*byte)(unsafe.Add(unsafe.Pointer(s.left[0].Base), n))
		s.left[0].Len -= n
	}
}
