package stream

import (
	"io"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are a socket's send and fill for a stream that has no descriptor of its own.

// portableWrite is the most that one Write is given, and so the least that a reader must take in each sendTimeout.
// A Write that has timed out cannot be continued: TLS, for one, is then broken for good.
const portableWrite = 64 << 10

func bytesOf(v unix.Iovec) []byte { return unsafe.Slice(v.Base, v.Len) }

func (s *socket) sendPortably(pieces []unix.Iovec) error {
	for _, piece := range pieces {
		for rest := bytesOf(piece); len(rest) > 0; {
			if err := s.SetWriteDeadline(time.Now().Add(s.sendTimeout)); err != nil {
				return err
			}
			n, err := s.Write(rest[:min(len(rest), portableWrite)])
			if rest = rest[n:]; err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *socket) fillPortably(pieces []unix.Iovec) error {
	for _, piece := range pieces {
		for rest := bytesOf(piece); len(rest) > 0; {
			n, err := io.ReadAtLeast(s.Conn, rest, 1)
			rest, s.moved = rest[n:], s.moved+n
			s.arrived(n)
			s.land(n)
			if err != nil {
				return err
			}
		}
	}
	return nil
}
