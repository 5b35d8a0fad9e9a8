package peerlink

import (
	"context"
	"crypto/tls"
	"net"
	"sync"

	"google.golang.org/grpc/peer"
)

// A connListener is the net.Listener that gRPC serves. It yields the connections that the gate has
// authenticated.
type connListener struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	close  func()
}

func newConnListener(addr net.Addr) *connListener {
	l := &connListener{addr: addr, conns: make(chan net.Conn), closed: make(chan struct{})}
	l.close = sync.OnceFunc(func() { close(l.closed) })
	return l
}

// serve passes c to gRPC, and returns when gRPC has closed it.
func (l *connListener) serve(c net.Conn) {
	done := make(chan struct{})
	served := &servedConn{Conn: c, socket: c.(*tls.Conn).NetConn(), onClose: sync.OnceFunc(func() { close(done) })}
	select {
	case l.conns <- served:
		<-done
	case <-l.closed:
	}
}

func (l *connListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *connListener) Close() error {
	l.close()
	return nil
}

func (l *connListener) Addr() net.Addr { return l.addr }

// A servedConn closes without sending TLS's close_notify, which could block on a frozen peer.
type servedConn struct {
	net.Conn
	socket  net.Conn
	onClose func()
}

func (c *servedConn) Close() error {
	c.onClose()
	return c.socket.Close()
}

// RemoteAddr carries the socket along, because the address is all of a connection that gRPC
// shows to a handler.
func (c *servedConn) RemoteAddr() net.Addr { return socketAddr{c.Conn.RemoteAddr(), c.socket} }

type socketAddr struct {
	net.Addr
	socket net.Conn
}

// socketOf returns the socket under a handler's stream.
func socketOf(ctx context.Context) net.Conn {
	p, _ := peer.FromContext(ctx)
	return p.Addr.(socketAddr).socket
}
