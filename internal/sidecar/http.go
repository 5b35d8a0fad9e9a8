package sidecar

import (
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	headerTimeout = 5 * time.Second
	// messageTimeout is for a whole request to arrive, and for its response to be read.
	messageTimeout = 10 * time.Second
	maxHeader      = 16 << 10
	// shutdownGrace is how long responses in progress have to finish when the server stops.
	shutdownGrace = 250 * time.Millisecond
)

// serveHTTP serves until stop is called, with limits on time, header size and connections. There is
// no idle timeout: closing an idle connection could race with a call that is not safe to retry.
func serveHTTP(listener net.Listener, handler http.Handler, logger hclog.Logger) (stop func()) {
	limiter := newConnLimiter(listener)
	server := &http.Server{
		Handler:           limiter.watchBodies(handler),
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       messageTimeout,
		WriteTimeout:      messageTimeout, // reply starts it again after a long wait for events
		IdleTimeout:       -1,
		MaxHeaderBytes:    maxHeader,
		ConnState:         limiter.track,
		ConnContext:       withConn,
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
