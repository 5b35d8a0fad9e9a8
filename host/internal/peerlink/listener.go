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
	served := &servedConn{Conn: c.(*tls.Conn), onClose: sync.OnceFunc(func() { close(done) })}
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
	*tls.Conn
	onClose func()
}

func (c *servedConn) Close() error {
	c.onClose()
	return c.NetConn().Close()
}

// RemoteAddr returns an address that also holds the connection. gRPC shows a handler only the address, so this is
// how connOf gets the connection back.
func (c *servedConn) RemoteAddr() net.Addr { return connAddr{c.Conn.RemoteAddr(), c.Conn} }

type connAddr struct {
	net.Addr
	conn *tls.Conn
}

// connOf returns the connection under a handler's stream.
func connOf(ctx context.Context) *tls.Conn {
	p, _ := peer.FromContext(ctx)
	return p.Addr.(connAddr).conn
}
