// Package sidecar puts a host behind HTTP and a unix socket, for engines that are not written in
// Go. It uses the host's public API alone and keeps no state of its own about requests.
package sidecar

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// ackTimeout is how long the engine has to acknowledge the last events of a drain.
const ackTimeout = time.Second

// A Sidecar is a host and its sockets.
type Sidecar struct {
	host    *host.Host
	handler *handler
	// cleanups are run in reverse order to release what Start acquired.
	cleanups []func()
	closeErr error
}

// Start opens a host and returns once its sockets accept. The config has its defaults, as
// [host.LoadConfig] gives them. The context bounds the start alone. A reload calls reread.
func Start(ctx context.Context, config host.Config, reread Reread) (*Sidecar, error) {
	if config.Logger == nil {
		config.Logger = hclog.Default()
	}
	s := &Sidecar{}
	if err := s.start(ctx, config, reread); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

func (s *Sidecar) start(ctx context.Context, config host.Config, reread Reread) error {
	// The cheap steps that can fail come before allocating the arena, which may be most of the machine's memory.
	lock, err := lockSocket(config.Socket)
	if err != nil {
		return err
	}
	s.cleanups = append(s.cleanups, lock.release)

	monitor, ready := newMonitor(), []any{"socket", config.Socket}
	if config.Metrics != "" {
		listener, err := net.Listen("tcp", config.Metrics)
		if err != nil {
			return fmt.Errorf("serving metrics: %w: free the port, or set metrics to another", err)
		}
		s.cleanups = append(s.cleanups, serveHTTP(listener, monitor, config.Logger))
		ready = append(ready, "metrics", listener.Addr().String())
	}

	if s.host, err = host.Open(ctx, config); err != nil {
		return err
	}
	s.cleanups = append(s.cleanups, func() { s.closeErr = s.host.Close() })
	s.handler = newHandler(s.host, config, reread)
	s.cleanups = append(s.cleanups, s.handler.hangUp)

	// Both sockets listen before either is served, so a client that reaches one can reach the other.
	arenaListener, err := listenPrivately(config.Socket + api.ArenaSuffix)
	if err != nil {
		return err
	}
	apiListener, err := listenPrivately(config.Socket)
	if err != nil {
		arenaListener.Close()
		return err
	}
	s.cleanups = append(s.cleanups, serveHTTP(apiListener, s.handler, config.Logger), s.handler.serveArena(arenaListener))

	if err := errors.Join(monitor.watch(s.host), monitor.registry.Register(s.handler.reloader.metric())); err != nil {
		return fmt.Errorf("registering the host's metrics: %w", err)
	}
	config.Logger.Info("sidecar ready", ready...)
	return nil
}

// Reload applies the config as it is now. It logs the outcome.
func (s *Sidecar) Reload() error { return s.handler.reloader.reload() }

// Shutdown refuses new requests, serves the live ones for up to the drain time, ends the rest, lets
// the engine acknowledge them and frees everything. It stops waiting for any of that when ctx ends.
func (s *Sidecar) Shutdown(ctx context.Context) error {
	s.host.Drain(ctx)
	ctx, cancel := context.WithTimeout(ctx, ackTimeout)
	defer cancel()
	s.handler.awaitAcknowledgement(ctx)
	return s.close()
}

func (s *Sidecar) close() error {
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
	s.cleanups = nil
	return s.closeErr
}
