// Package stream is a whole transport for any network that has reliable byte streams, such as TCP, TLS or QUIC.
// The plugin supplies only [Network.Listen] and [Network.Dial]. This package does the rest:
//
//   - It puts a version and a random key in the address, and serves only peers that prove the key.
//   - It encrypts and authenticates every stream that leaves the machine.
//   - It keeps several streams to each peer. On one of them it sends a slice's plan, and the source answers with the
//     bytes of its segments, end to end. They go straight from arena to arena, and are reported as progress.
//   - If a stream breaks or falls silent, it dials another and goes on from the byte that it had reached.
//   - It turns failures into the SDK's errors.
//
// Such a plugin has the options of the tcp plugin, which docs/tcp.md describes.
package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
)

// A Network makes streams. They need Read, Write, Close and the three deadline methods, as [net.Conn] defines them:
// in particular, Close must end a Read or Write that is waiting, and must not itself wait for the peer.
//
// A stream whose peer has died must fail within 15 s, and one whose peer is frozen must last at least 5 s.
type Network struct {
	// Listen takes a host:port, whose port may be 0. The listener's Addr must be one too. Its Accept must not
	// wait for any one peer, such as for a handshake.
	Listen func(address string) (net.Listener, error)

	// Dial takes a host:port, whose host may be a name. It returns soon after ctx ends, and ctx has no hold on the
	// stream afterwards. Its error wraps [sdk.ErrUnreachable] only if no later dial could work.
	Dial func(ctx context.Context, address string) (net.Conn, error)

	// Version is that of what Listen and Dial say to each other. Peers with another are unreachable.
	Version int

	// Options may point to a struct of the plugin's own options, as for [sdk.Options.Decode]. They are set before
	// Listen is called.
	Options any
}

// Plugin returns the transport over a network, for [sdk.Serve].
func Plugin(name, version string, network Network) sdk.Plugin {
	return sdk.Plugin{Name: name, Version: version, AnyRegion: true, Open: func(_ context.Context, env sdk.Env) (sdk.Transport, error) {
		return open(name, network, env)
	}}
}

// errLost stands for any failure of a foreign stream. We cannot know what a vendor's errors mean.
var errLost = errors.New("the stream is lost")

// A dialError is the failure of Network.Dial.
type dialError struct{ error }

func (e dialError) Unwrap() error { return e.error }

// mayBeBusy reports whether a dial may have failed only because the peer had too many at once. QUIC refuses
// then, where TCP waits. Of all that a vendor's Dial may return, we know only timeouts and package net's errors.
func mayBeBusy(err error) bool {
	known, _ := errors.AsType[net.Error](err)
	return errors.As(err, new(dialError)) && isTransient(err) &&
		!errors.As(err, new(*net.OpError)) && (known == nil || !known.Timeout())
}

// A foreign stream is one that can only be used through its methods.
type foreign struct{ net.Conn }

func (c foreign) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	return n, fromNetwork(err)
}

func (c foreign) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	return n, fromNetwork(err)
}

func (c foreign) SetDeadline(t time.Time) error      { return fromNetwork(c.Conn.SetDeadline(t)) }
func (c foreign) SetReadDeadline(t time.Time) error  { return fromNetwork(c.Conn.SetReadDeadline(t)) }
func (c foreign) SetWriteDeadline(t time.Time) error { return fromNetwork(c.Conn.SetWriteDeadline(t)) }

func fromNetwork(err error) error {
	if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	// Only its text is kept, since it might pass for the read's own context.Canceled.
	return fmt.Errorf("%s (%w)", err.Error(), errLost)
}

// adopt wraps all but the standard library's own sockets. A type that embeds one may have its own Read and Write.
func adopt(c net.Conn) net.Conn {
	if _, isPlain := c.(*net.TCPConn); isPlain {
		return c
	}
	return foreign{c}
}

// ipOf returns nil for an address that has no IP address.
func ipOf(a net.Addr) net.IP {
	switch a := a.(type) {
	case *net.TCPAddr:
		return a.IP
	case *net.UDPAddr:
		return a.IP
	}
	return nil
}
