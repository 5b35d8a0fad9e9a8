package tcp

import (
	"bufio"
	"errors"
	"net"
	"syscall"
	"time"
)

// serve answers one stream's requests until it ends or breaks the protocol. An idle stream has no
// timeout, since keep-alives detect a dead reader. The timeout applies once a request has begun.
func (t *transport) serve(c net.Conn) {
	s, err := newSocket(c)
	if err != nil {
		return
	}
	s.sendTimeout = t.Timeout
	if remote := c.RemoteAddr().(*net.TCPAddr).IP; remote.IsLoopback() || remote.Equal(c.LocalAddr().(*net.TCPAddr).IP) {
		useReno(c.(syscall.Conn))
	}
	in := bufio.NewReaderSize(c, 512)
	for err == nil {
		err = t.answer(s, in)
	}
	if errors.Is(err, errProtocol) && c.SetWriteDeadline(time.Now().Add(t.Timeout)) == nil {
		reason := err.Error()
		_, _ = c.Write(appendMessage(nil, kindRefusal, []byte(reason[:min(len(reason), maxRefusal)]))) // best effort
	}
}

func (t *transport) answer(s *socket, in *bufio.Reader) error {
	if err := s.SetDeadline(time.Time{}); err != nil {
		return err
	}
	if _, err := in.Peek(1); err != nil {
		return err
	}
	if err := s.SetDeadline(time.Now().Add(t.Timeout)); err != nil {
		return err
	}
	plan, err := readRequest(in, t.regions)
	if err != nil {
		return err
	}
	if err := s.sendHeader(appendHeader(nil, kindData, plan.Bytes())); err != nil {
		return err
	}
	return send(s, t.regions[plan.SrcRegion()].Data, plan, t.pipes)
}
