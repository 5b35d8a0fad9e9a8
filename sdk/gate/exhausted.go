package gate

import (
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/proofs"
)

// ErrTurnedAway means that the other end is alive, but could not take the connection. A server
// sends its text, which is as long as a nonce, in place of the first thing that it would have sent.
var ErrTurnedAway = errors.New(proofs.TurnedAway)

const (
	acceptPause   = 50 * time.Millisecond
	turnAwayAfter = 500 * time.Millisecond
)

// relieve is called when an accept has failed for lack of descriptors, as it has since the given time. If a
// connection is waiting, it frees a descriptor for it, or after a while tells it why it is not served. It reports
// whether one was waiting: Linux fails an accept for lack of a descriptor even if none is.
func (s *Server) relieve(since time.Time) (waiting bool) {
	switch {
	case !s.awaitConnection(0):
		s.awaitConnection(acceptPause)
		return false
	case s.closeOverdue() || s.pool.MakeRoom():
	case time.Since(since) < turnAwayAfter:
		time.Sleep(acceptPause / 10)
	default:
		s.turnAway()
	}
	return true
}

func (s *Server) turnAway() {
	s.pool.closeSpare()
	defer s.pool.keepSpare()
	switch c, err := s.listener.Accept(); {
	case err != nil:
		time.Sleep(acceptPause)
	case s.pool.keepSpare(): // the shortage has just ended
		s.start(c)
	default:
		_, _ = c.Write([]byte(ErrTurnedAway.Error())) // best effort; a new socket has room for it
		c.Close()
	}
}

// awaitConnection reports whether a connection is in the listener's backlog within the timeout.
func (s *Server) awaitConnection(timeout time.Duration) (waiting bool) {
	if l, ok := s.listener.(syscall.Conn); ok {
		if raw, err := l.SyscallConn(); err == nil && raw.Control(func(fd uintptr) {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
			waiting = n > 0
		}) == nil {
			return waiting
		}
	}
	time.Sleep(acceptPause)
	return true // for all that we can tell
}

func (s *Server) closeOverdue() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unproven.closeOverdue()
}
