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
	// messageTimeout is for a whole request to arrive, and for an answer to be taken.
	messageTimeout = 10 * time.Second
	maxHeader      = 16 << 10
	maxConnections = 512
	// lastAnswers is how long the answers that are being written may take when the server stops.
	lastAnswers = 250 * time.Millisecond
)

// serveHTTP serves until stop, within limits on what a client can hold. A connection that has made
// a request may then idle for ever, since closing it could race with a call that must not be repeated.
func serveHTTP(listener net.Listener, handler http.Handler, logger hclog.Logger) (stop func()) {
	server := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       messageTimeout,
		WriteTimeout:      messageTimeout, // reply starts it again after a long wait for events
		IdleTimeout:       -1,
		MaxHeaderBytes:    maxHeader,
		ConnState:         (&crowd{limit: maxConnections, members: map[net.Conn]member{}}).track,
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
		ctx, cancel := context.WithTimeout(context.Background(), lastAnswers)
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

// A crowd bounds a server's connections. It makes room for every newcomer, so that
// silent connections cannot lock out an engine or a liveness probe.
type crowd struct {
	limit int

	mu      sync.Mutex
	members map[net.Conn]member
}

type member struct {
	state http.ConnState
	since time.Time
}

// claims ranks connections by their right to stay.
var claims = map[http.ConnState]int{http.StateNew: 0, http.StateIdle: 1, http.StateActive: 2}

func (m member) yieldsTo(other member) bool {
	if m.state != other.state {
		return claims[m.state] < claims[other.state]
	}
	return m.since.Before(other.since)
}

func (c *crowd) track(conn net.Conn, state http.ConnState) {
	if surplus := c.update(conn, state); surplus != nil {
		surplus.Close()
	}
}

func (c *crowd) update(conn net.Conn, state http.ConnState) (surplus net.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if state == http.StateNew && len(c.members) >= c.limit {
		for other, m := range c.members {
			if surplus == nil || m.yieldsTo(c.members[surplus]) {
				surplus = other
			}
		}
		delete(c.members, surplus)
	}
	if _, known := c.members[conn]; state == http.StateClosed || state == http.StateHijacked {
		delete(c.members, conn)
	} else if known || state == http.StateNew {
		c.members[conn] = member{state, time.Now()}
	}
	return surplus
}
