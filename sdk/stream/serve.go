package stream

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"net"
	"syscall"
	"time"
)

// firstRequestGrace is how long a new stream is safe from being closed for lack of descriptors, so that it gets to
// carry at least one read.
const firstRequestGrace = time.Second

// serve answers one stream's requests until it ends or breaks the protocol. An idle stream has no
// timeout, since keep-alives detect a dead reader. The timeout applies once a request has begun.
func (t *transport) serve(c net.Conn) {
	s := c.(*socket) // accept made it
	s.sendTimeout = t.Timeout
	if remote := ipOf(c.RemoteAddr()); s.raw != nil && (remote.IsLoopback() || remote.Equal(ipOf(c.LocalAddr()))) {
		useReno(s.Conn.(syscall.Conn))
	}
	in := bufio.NewReaderSize(c, 512)
	var err error
	for unused := true; err == nil; unused = false {
		if err = t.await(s, in, unused); err == nil {
			err = t.answer(s, in)
		}
	}
	// Telling the consumer why the stream ends is best effort.
	switch reason := err.Error(); {
	case c.SetWriteDeadline(time.Now().Add(t.Timeout)) != nil:
	case errors.Is(err, errDamaged):
		_ = s.sendMessage(kindDamaged, nil)
	case errors.Is(err, errProtocol):
		_ = s.sendMessage(kindRefusal, []byte(reason[:min(len(reason), maxRefusal)]))
	}
}

// await waits for the first byte of a request, and then starts its timeout. While it waits, the pool may close the
// stream to free a descriptor.
func (t *transport) await(s *socket, in *bufio.Reader, unused bool) error {
	if unused && s.SetDeadline(time.Now().Add(firstRequestGrace)) == nil {
		_, _ = in.Peek(1) // a failure shows again below
	}
	if in.Buffered() == 0 {
		if err := s.SetDeadline(time.Time{}); err != nil {
			return err
		}
		resume := t.pool.Idle(s, true)
		if _, err := in.Peek(1); !resume() || err != nil {
			return cmp.Or(err, net.ErrClosed)
		}
	}
	return s.SetDeadline(time.Now().Add(t.Timeout))
}

func (t *transport) answer(s *socket, in *bufio.Reader) error {
	var from io.Reader = in
	if s.ciphers != nil {
		records := newOpener(in, &s.ciphers.in)
		defer records.release()
		from = records
	}
	switch r, err := readRequest(from, t.regions); {
	case err != nil:
		return err
	case r.zeros > 0:
		return s.sendMessage(kindData, zeros[:r.zeros])
	default:
		return send(s, t.regions[r.plan.SrcRegion()].Data, r.plan, t.pipes)
	}
}
