package sidecar

import (
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/host"
)

// acceptBackoff is the wait after a failed accept, which means that descriptors have run out.
const acceptBackoff = 50 * time.Millisecond

// serveArena sends everyone who connects the incarnation and the arena's descriptor, until stop.
func serveArena(listener *net.UnixListener, h *host.Host) (stop func()) {
	line := []byte(h.Status().Incarnation + "\n")
	rights := unix.UnixRights(int(h.ArenaFile().Fd()))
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
			// A new connection has room for one line, so this fails only if the client has gone.
			_, _, _ = conn.WriteMsgUnix(line, rights, nil)
			conn.Close()
		}
	}()
	return func() {
		listener.Close()
		<-done
	}
}
