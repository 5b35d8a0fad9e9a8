package peerlink

import (
	"context"
	"crypto/tls"
	"net"
	"sync"

	"google.golang.org/grpc/peer"
)

// A handover is a listener through which proven connections pass from the gate to gRPC.
type handover struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	close  func()
}

func newHandover(addr net.Addr) *handover {
	h := &handover{addr: addr, conns: make(chan net.Conn), closed: make(chan struct{})}
	h.close = sync.OnceFunc(func() { close(h.closed) })
	return h
}

// offer lends c to gRPC, and returns when gRPC is done with it.
func (h *handover) offer(c net.Conn) {
	done := make(chan struct{})
	lent := &lentConn{Conn: c, socket: c.(*tls.Conn).NetConn(), giveBack: sync.OnceFunc(func() { close(done) })}
	select {
	case h.conns <- lent:
		<-done
	case <-h.closed:
	}
}

func (h *handover) Accept() (net.Conn, error) {
	select {
	case c := <-h.conns:
		return c, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *handover) Close() error {
	h.close()
	return nil
}

func (h *handover) Addr() net.Addr { return h.addr }

// A lentConn closes without the TLS goodbye, which could wait for a frozen peer.
type lentConn struct {
	net.Conn
	socket   net.Conn
	giveBack func()
}

func (c *lentConn) Close() error {
	c.giveBack()
	return c.socket.Close()
}

// RemoteAddr carries the socket along, because the address is all of a connection that gRPC
// shows to a handler.
func (c *lentConn) RemoteAddr() net.Addr { return socketAddr{c.Conn.RemoteAddr(), c.socket} }

type socketAddr struct {
	net.Addr
	socket net.Conn
}

// socketOf returns the socket under a handler's stream.
func socketOf(ctx context.Context) net.Conn {
	p, _ := peer.FromContext(ctx)
	return p.Addr.(socketAddr).socket
}
