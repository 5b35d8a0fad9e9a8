package sidecar

import (
	"context"
	"crypto/rand"
	"io"
	"net"
	"net/http"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// An attachment ties an engine's requests to the connection on which it attached. The kernel closes
// that when the engine dies, however it dies.
type attachment struct {
	view   *host.Host
	detach func()
	// token is in each of the engine's calls, so that one that was still on its way when the engine
	// died is refused, and does not pass for the next engine's.
	token string
	conn  net.Conn

	ctx    context.Context
	cancel context.CancelFunc // closes the connection
	gone   chan struct{}
}

func (s *handler) attach(_ *host.Host, r *http.Request) (any, error) {
	var body api.Attach
	if r.ContentLength != 0 {
		if err := s.bodies.decode(r, &body); err != nil {
			return nil, err
		}
	}
	view, detach, err := s.host.Attach(r.Context(), body.Name)
	if err != nil {
		return nil, err
	}
	a := &attachment{view: view, detach: detach, token: rand.Text(), conn: connOf(r), gone: make(chan struct{})}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	s.engine.Store(a)
	return a, nil
}

// hold answers the call, and then keeps the engine attached until the connection ends. It takes that
// from the server, whose limits on time and connections must not end it.
func (a *attachment) hold(w http.ResponseWriter, status int) {
	defer close(a.gone)
	defer a.cancel()
	defer a.detach()
	reply(w, status, api.Attached{Engine: a.token})
	control := http.NewResponseController(w)
	if control.Flush() != nil {
		return
	}
	conn, _, err := control.Hijack()
	if err != nil {
		return
	}
	context.AfterFunc(a.ctx, func() { conn.Close() })
	_, _ = io.Copy(io.Discard, conn) // an error too is the end
}

// caller returns the view of the host that a call is for.
func (s *handler) caller(r *http.Request) (*host.Host, error) {
	token := r.Header.Get(api.EngineHeader)
	if token == "" {
		return s.host, nil
	}
	if a := s.engine.Load(); a != nil && a.token == token {
		return a.view, nil
	}
	return nil, &api.Error{Code: api.Conflict, Message: "this engine is no longer attached"}
}

// hangUp closes the attached engine's connection. The server has stopped.
func (s *handler) hangUp() {
	if a := s.engine.Load(); a != nil {
		a.cancel()
		<-a.gone
	}
}
