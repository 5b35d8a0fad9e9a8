package stream

import (
	"cmp"
	"errors"
	"io"
	"math"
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
	raw         syscall.RawConn // nil for a foreign stream
	ciphers     *ciphers        // nil if the stream is in the clear
	sendTimeout time.Duration   // how long the reader may take no byte
	arrived     func(n int)     // told of the bytes that fill takes from the network
	land        func(n int)     // told of the bytes that have reached the arena
	moved       int             // payload so far: what send has given to the kernel, or fill has read

	// The transfer under way, kept here so that step needs no closure of its own.
	step  func(fd uintptr) bool
	trap  uintptr
	left  []unix.Iovec
	pipe  *pipe
	piped int // bytes in the pipe
	err   error
}

// A vector holds a batch as iovecs.
type vector [batchPieces]unix.Iovec

func (v *vector) of(pieces ...[]byte) []unix.Iovec {
	for i, p := range pieces {
		v[i] = unix.Iovec{Base: &p[0], Len: uint64(len(p))}
	}
	return v[:len(pieces)]
}

func newSocket(c net.Conn, k *ciphers) (s *socket, err error) {
	s = &socket{Conn: c, ciphers: k}
	if plain, isPlain := c.(*net.TCPConn); isPlain {
		s.raw, err = plain.SyscallConn()
	}
	s.step = s.advance
	return s, err
}

// sendMessage sends anything but the segments of a plan.
func (s *socket) sendMessage(k kind, body []byte) error {
	message := appendMessage(nil, k, body)
	if s.ciphers != nil {
		w := newSealer(s)
		return w.finish(w.write(message))
	}
	_, err := s.Write(message)
	return err
}

// sendHeader leaves header to go out with the data that follows it.
func (s *socket) sendHeader(header []byte) error {
	if s.raw == nil {
		return s.sendPortably([]unix.Iovec{{Base: &header[0], Len: uint64(len(header))}})
	}
	var failure error
	err := s.raw.Write(func(fd uintptr) bool {
		for failure = nil; len(header) > 0 && (failure == nil || failure == unix.EINTR); {
			var n int
			n, failure = unix.SendmsgN(int(fd), header, nil, nil, unix.MSG_MORE|unix.MSG_NOSIGNAL)
			header = header[max(n, 0):]
		}
		return failure != unix.EAGAIN
	})
	return cmp.Or(err, os.NewSyscallError("sendmsg", failure))
}

// send sends all of pieces, through p unless that is nil. It gives up only if the reader takes no byte for
// sendTimeout. To know that it has to ask the kernel, since a full socket becomes writable again only after a
// third of it has drained.
func (s *socket) send(pieces []unix.Iovec, p *pipe) error {
	if s.raw == nil {
		return s.sendPortably(pieces)
	}
	const looks = 4 // in each sendTimeout
	s.trap, s.left, s.pipe, s.piped, s.err = unix.SYS_WRITEV, pieces, p, 0, nil
	for quiet, taken := 0, math.MinInt; ; {
		if err := s.SetWriteDeadline(time.Now().Add(s.sendTimeout / looks)); err != nil {
			return err
		}
		err := s.raw.Write(s.step)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return cmp.Or(err, s.err)
		}
		if now := s.moved - s.unacknowledged(); now != taken {
			quiet, taken = 0, now
		} else if quiet++; quiet == looks {
			return err
		}
	}
}

// unacknowledged returns how many sent bytes the other end has yet to take, or 0 if that is not known.
func (s *socket) unacknowledged() (n int) {
	_ = s.raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	return n
}

// fill reads until all of pieces are full.
func (s *socket) fill(pieces []unix.Iovec) error {
	if s.raw == nil {
		return s.fillPortably(pieces)
	}
	s.trap, s.left, s.pipe, s.piped, s.err = unix.SYS_READV, pieces, nil, 0, nil
	if err := s.raw.Read(s.step); err != nil {
		return err
	}
	return s.err
}

// advance moves bytes until the transfer is over, or returns false to wait for the socket.
func (s *socket) advance(fd uintptr) (over bool) {
	for (len(s.left) > 0 || s.piped > 0) && s.err == nil {
		switch n, errno := s.call(fd); {
		case errno == unix.EAGAIN:
			return false
		case errno == unix.EINTR:
		case errno != 0:
			s.err = os.NewSyscallError("moving data", errno)
		case n == 0:
			s.err = io.ErrUnexpectedEOF
		case s.piped > 0:
			s.piped -= int(n)
			s.moved += int(n)
		case s.pipe != nil:
			s.consume(uint64(n))
			s.piped = int(n)
		default:
			s.consume(uint64(n))
			if s.moved += int(n); s.trap == unix.SYS_READV {
				s.arrived(int(n))
				s.land(int(n))
			}
		}
	}
	return true
}

func (s *socket) call(fd uintptr) (n uintptr, errno unix.Errno) {
	trap := s.trap
	switch {
	case s.piped > 0:
		n, _, errno = unix.Syscall6(unix.SYS_SPLICE, uintptr(s.pipe.out), 0, fd, 0, uintptr(s.piped), 0)
		return n, errno
	case s.pipe != nil:
		trap, fd = unix.SYS_VMSPLICE, uintptr(s.pipe.in)
	}
	n, _, errno = unix.Syscall6(trap, fd, uintptr(unsafe.Pointer(&s.left[0])), uintptr(len(s.left)), 0, 0, 0)
	return n, errno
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

// useReno is for streams that stay within this machine. No network can be congested there, and
// BBR's timers cost a quarter of the speed. Reno has none, and every user may choose it. It is best
// set on the listener, because Linux goes on pacing a socket that has begun with BBR.
func useReno(c syscall.Conn) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") // streams work without it
		})
	}
}
