package sidecar

import (
	"context"
	"io"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxConnections = 512
	// The API may take a quarter of the descriptors and the metrics port an eighth. The rest are for
	// peers and plugins.
	apiShare, metricsShare = 4, 8
	// evictionGrace gives a connection time to send its request before a crowd behind it pushes it out.
	evictionGrace = 25 * time.Millisecond

	// stateSending is ours: a request with a body, which its client may never finish.
	stateSending http.ConnState = -1
)

// A connLimiter bounds a server's connections. At the limit it evicts an old one to admit a new one,
// so that silent connections cannot lock out an engine or a liveness probe.
type connLimiter struct {
	limit int

	mu    sync.Mutex
	conns map[net.Conn]trackedConn
}

func newConnLimiter(listener net.Listener) *connLimiter {
	share := uint64(metricsShare)
	if listener.Addr().Network() == "unix" {
		share = apiShare
	}
	var descriptors unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors) // it fails only on bad arguments
	return &connLimiter{limit: int(min(max(descriptors.Cur/share, 2), maxConnections)), conns: map[net.Conn]trackedConn{}}
}

type trackedConn struct {
	state http.ConnState
	since time.Time
}

// keepPriority orders connections for eviction: the lowest goes first, and among equals the oldest.
var keepPriority = map[http.ConnState]int{http.StateNew: 0, stateSending: 0, http.StateIdle: 1, http.StateActive: 2}

func (t trackedConn) evictsBefore(other trackedConn) bool {
	if mine, theirs := keepPriority[t.state], keepPriority[other.state]; mine != theirs {
		return mine < theirs
	}
	return t.since.Before(other.since)
}

// track is the server's ConnState hook. For a new connection it runs in the loop that accepts, so
// while it waits further ones stay in the kernel's backlog, where they cost no descriptor.
func (c *connLimiter) track(conn net.Conn, state http.ConnState) {
	for state == http.StateNew {
		evicted, admitted := c.admit(conn)
		if evicted != nil {
			evicted.Close()
		}
		if admitted {
			return
		}
		time.Sleep(time.Millisecond)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.conns[conn]; state == http.StateClosed || state == http.StateHijacked {
		delete(c.conns, conn)
	} else if known {
		c.conns[conn] = trackedConn{state, time.Now()}
	}
}

// admit adds conn, unless the connection that would have to go has not had its chance yet.
func (c *connLimiter) admit(conn net.Conn) (evicted net.Conn, admitted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.conns) >= c.limit {
		for other, t := range c.conns {
			if evicted == nil || t.evictsBefore(c.conns[evicted]) {
				evicted = other
			}
		}
		if t := c.conns[evicted]; time.Since(t.since) < evictionGrace || t.state == http.StateNew && hasUnread(evicted) {
			return nil, false
		}
		delete(c.conns, evicted)
	}
	c.conns[conn] = trackedConn{http.StateNew, time.Now()}
	return evicted, true
}

// hasUnread reports whether bytes wait on conn, so that it is we who are slow.
func hasUnread(conn net.Conn) bool {
	unread := 0
	if raw, err := conn.(syscall.Conn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { unread, _ = unix.IoctlGetInt(int(fd), unix.SIOCINQ) }) // a closed one has none
	}
	return unread > 0
}

type connKey struct{}

func withConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, conn)
}

func connOf(r *http.Request) net.Conn {
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	return conn
}

// watchBodies lets a request whose body has stalled be evicted before an engine's wait for events.
func (c *connLimiter) watchBodies(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			conn := connOf(r)
			c.track(conn, stateSending)
			r = r.WithContext(r.Context()) // a copy, since the server looks at the body that it made
			r.Body = &watchedBody{r.Body, func() { c.track(conn, http.StateActive) }}
		}
		next.ServeHTTP(w, r)
	})
}

type watchedBody struct {
	io.ReadCloser
	arrived func()
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.arrived()
	}
	return n, err
}
