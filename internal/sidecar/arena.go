package sidecar

import (
	"context"
	"errors"
	"net"
	"net/http"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// acceptBackoff is the wait after a failed accept, which means that descriptors have run out.
const acceptBackoff = 50 * time.Millisecond

// serveArena sends everyone who connects the incarnation and the arena's descriptor, until stop. Each may be
// a new engine that will never attach, so its predecessor's requests are ended first. If they cannot be, it
// gets the reason and no descriptor.
func (s *handler) serveArena(listener *net.UnixListener) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for {
			conn, err := listener.AcceptUnix()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				time.Sleep(acceptBackoff)
				continue
			}
			line, rights := s.incarnation, unix.UnixRights(int(s.host.ArenaFile().Fd()))
			if err := s.vacate(ctx); err != nil {
				line, rights = err.Error(), nil
			}
			// A new connection has room for one line, so this fails only if the client has gone.
			_, _, _ = conn.WriteMsgUnix([]byte(line+"\n"), rights, nil)
			conn.Close()
		}
	}()
	return func() {
		cancel()
		listener.Close()
		<-done
	}
}

func (s *handler) vacate(ctx context.Context) error {
	s.handover.Lock() // waits for the calls that still found their caller there
	a := s.engine.Load()
	s.handover.Unlock()
	if a != nil && hasHungUp(a.conn) {
		select {
		case <-a.gone:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return s.host.Vacate(ctx)
}

// ifStillThere makes a call that gives the host blocks, unless its caller has gone. A call can still be
// in a socket's buffer when its engine dies, and must not take effect once the next one has the arena.
func (s *handler) ifStillThere(r *http.Request, call func() error) error {
	s.handover.RLock()
	defer s.handover.RUnlock()
	if hasHungUp(connOf(r)) {
		return &api.Error{Code: api.Conflict, Message: "the caller has closed its connection"}
	}
	return call()
}

// hasHungUp reports whether either end has closed a unix socket. Merely to stop writing is not that.
func hasHungUp(conn net.Conn) (closed bool) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) {
			polled := []unix.PollFd{{Fd: int32(fd)}}
			for _, err := unix.Poll(polled, 0); err == unix.EINTR; {
				_, err = unix.Poll(polled, 0)
			}
			closed = polled[0].Revents&unix.POLLHUP != 0
		})
	}
	return closed || err != nil
}
