// Command kvhaul-plugin-quic is a transport over QUIC. Each stream has a QUIC connection of its own.
package main

import (
	"context"
	"net"
	"time"

	"github.com/quic-go/quic-go"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/stream"
)

// Silence is the only sign of a dead peer. QUIC gives up on a handshake after twice its timeout in any case.
var config = &quic.Config{MaxIdleTimeout: 10 * time.Second, KeepAlivePeriod: 3 * time.Second, HandshakeIdleTimeout: 6 * time.Second}

func main() { sdk.Serve(stream.Plugin("quic", "1.0.0", stream.Network{Listen: listen, Dial: dial})) }

type listener struct{ *quic.Listener }

func listen(address string) (net.Listener, error) {
	l, err := quic.ListenAddr(address, anonymousTLS(), config)
	return listener{l}, err
}

func (l listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept(context.Background())
	if err != nil {
		return nil, err
	}
	s, err := c.OpenStream() // to accept one would be to wait for the peer
	return newConn(c, s, err)
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	c, err := quic.DialAddr(ctx, address, anonymousTLS(), config)
	if err != nil {
		return nil, err
	}
	s, err := c.AcceptStream(ctx)
	return newConn(c, s, err)
}

type conn struct {
	*quic.Stream
	*quic.Conn
}

func newConn(c *quic.Conn, s *quic.Stream, err error) (net.Conn, error) {
	if err != nil {
		_ = c.CloseWithError(0, "") // it returns no error
		return nil, err
	}
	return conn{s, c}, nil
}

func (c conn) Close() error { return c.CloseWithError(0, "") }
