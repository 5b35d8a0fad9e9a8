package sidecar

import (
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	headerTimeout = 5 * time.Second
	// messageTimeout is for a whole request to arrive, and for its response to be read.
	messageTimeout = 10 * time.Second
	maxHeader      = 16 << 10
	maxConnections = 512
	// shutdownGrace is how long responses in progress have to finish when the server stops.
	shutdownGrace = 250 * time.Millisecond
)

// serveHTTP serves until stop is called, with limits on time, header size and connections. There is
// no idle timeout: closing an idle connection could race with a call that is not safe to retry.
func serveHTTP(listener net.Listener, handler http.Handler, logger hclog.Logger) (stop func()) {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       messageTimeout,
		WriteTimeout:      messageTimeout, // reply starts it again after a long wait for events
		IdleTimeout:       -1,
		MaxHeaderBytes:    maxHeader,
		ConnState:         (&connLimiter{limit: maxConnections, conns: map[net.Conn]trackedConn{}}).track,
		ErrorLog:          log.New(limitedLog{safelog.NewLimiter(logger)}, "", 0),
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			logger.Error("no longer accepting connections", "address", listener.Addr(), "error", err)
		}
	}()
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			server.Close()
		}
		<-done
	}
}

type limitedLog struct{ *safelog.Limiter }

func (l limitedLog) Write(line []byte) (int, error) {
	l.Log(hclog.Warn, "HTTP server error", "error", safelog.Text(string(line)))
	return len(line), nil
}

// A connLimiter bounds a server's connections. At the limit it evicts an old one to admit a new one,
// so that silent connections cannot lock out an engine or a liveness probe.
type connLimiter struct {
	limit int

	mu    sync.Mutex
	conns map[net.Conn]trackedConn
}

type trackedConn struct {
	state http.ConnState
	since time.Time
}

// keepPriority orders connections for eviction: the lowest goes first, and among equals the oldest.
var keepPriority = map[http.ConnState]int{http.StateNew: 0, http.StateIdle: 1, http.StateActive: 2}

func (t trackedConn) evictsBefore(other trackedConn) bool {
	if t.state != other.state {
		return keepPriority[t.state] < keepPriority[other.state]
	}
	return t.since.Before(other.since)
}

func (c *connLimiter) track(conn net.Conn, state http.ConnState) {
	if evicted := c.update(conn, state); evicted != nil {
		evicted.Close()
	}
}

func (c *connLimiter) update(conn net.Conn, state http.ConnState) (evicted net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if state == http.StateNew && len(c.conns) >= c.limit {
		for other, t := range c.conns {
			if evicted == nil || t.evictsBefore(c.conns[evicted]) {
				evicted = other
			}
		}
		delete(c.conns, evicted)
	}
	if _, known := c.conns[conn]; state == http.StateClosed || state == http.StateHijacked {
		delete(c.conns, conn)
	} else if known || state == http.StateNew {
		c.conns[conn] = trackedConn{state, time.Now()}
	}
	return evicted
}
