// Package peerlink is the side channel: links between hosts, which carry leases and never payload.
//
// A link is one gRPC stream on a TLS 1.3 connection of its own, opened by the consumer. Sending
// never blocks, and what arrives is handed on in order from one goroutine for each link.
package peerlink

import (
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
)

// ErrUnauthorized is in the error of a link to a host with another secret, or to an address
// that is not allowed.
var ErrUnauthorized = errors.New("not authorized")

var errOtherSecret = fmt.Errorf("%w: the two hosts do not have the same secret", ErrUnauthorized)

// Trust authenticates peers, and limits the addresses that a host listens on and dials.
//
// Every host derives the same signing key from the shared secret and accepts only that key at the
// other end. The TLS handshake then proves the secret both ways without sending it. Hosts with no
// secret derive a key that anyone can, which is why they stay on loopback, and deal only with their
// own user. During a rotation a host still shows one key, and accepts several.
type Trust struct {
	tls      *tls.Config
	secret   bool
	keys     []string // the public ones that are accepted; the first is ours
	networks []netip.Prefix
}

// NewTrust returns the trust of a host with the first of those secrets, which may be empty, and that
// accepts them all. If any networks are given it dials only into those.
func NewTrust(secrets []string, networks []netip.Prefix) (*Trust, error) {
	t := &Trust{secret: secrets[0] != "", networks: networks}
	var keys []ed25519.PrivateKey
	for _, secret := range secrets {
		seed, err := hkdf.Key(sha256.New, []byte("kvhaul:"+secret), nil, "side channel v1", ed25519.SeedSize)
		if err != nil {
			return nil, err
		}
		key := ed25519.NewKeyFromSeed(seed)
		keys, t.keys = append(keys, key), append(t.keys, string(key.Public().(ed25519.PublicKey)))
	}
	cert, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, keys[0].Public(), keys[0])
	if err != nil {
		return nil, err
	}
	t.tls = &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: keys[0]}},
		NextProtos:             []string{"h2"},
		SessionTicketsDisabled: true,
		// Names, dates and issuers mean nothing here. The key is checked below instead.
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if !slices.Contains(t.keys, keyOf(s)) {
				return errOtherSecret
			}
			return nil
		},
	}
	return t, nil
}

func keyOf(s tls.ConnectionState) string {
	if len(s.PeerCertificates) == 0 {
		return ""
	}
	key, _ := s.PeerCertificates[0].PublicKey.(ed25519.PublicKey)
	return string(key)
}

// HasSecret reports whether the host may use other addresses than loopback.
func (t *Trust) HasSecret() bool { return t.secret }

// Equal reports whether the two would make and accept the same links.
func (t *Trust) Equal(other *Trust) bool {
	return slices.Equal(t.keys, other.keys) && slices.Equal(t.networks, other.networks)
}

// Drops reports whether t refuses a secret that the earlier Trust accepted.
func (t *Trust) Drops(earlier *Trust) bool {
	return slices.ContainsFunc(earlier.keys, func(key string) bool { return !slices.Contains(t.keys, key) })
}

// Accepts reports whether the secret that c proved, perhaps to an earlier Trust, is one of t's.
func (t *Trust) Accepts(c *Consumer) bool { return slices.Contains(t.keys, c.key) }

// Listen binds the side channel's address.
func (t *Trust) Listen(ctx context.Context, address string) (net.Listener, error) {
	config := net.ListenConfig{Control: func(_, resolved string, _ syscall.RawConn) error {
		if !t.secret && !ip(resolved).IsLoopback() {
			return fmt.Errorf("%w: only loopback can be used without a secret; set secret_file or KVHAUL_SECRET", ErrUnauthorized)
		}
		return nil
	}}
	return config.Listen(ctx, "tcp", address)
}

// dial connects and authenticates both ends. The address is checked after it has been resolved, and
// before any packet is sent to it.
func (t *Trust) dial(ctx context.Context, address string, alive func()) (*dialedConn, error) {
	dialer := net.Dialer{Control: func(_, resolved string, _ syscall.RawConn) error { return t.allow(ip(resolved)) }}
	socket, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	alive()
	conn := &dialedConn{Conn: tls.Client(&watchedConn{Conn: socket, alive: alive}, t.tls), socket: socket}
	// In TLS 1.3 the producer checks our key only after our side of the handshake is over. If we accept just one
	// key, the producer has shown that same key, and so will accept ours. If we accept several it may refuse us,
	// so we wait for its first byte to find out.
	if err = conn.HandshakeContext(ctx); err == nil && len(t.keys) > 1 {
		err = conn.awaitVerdict(ctx)
	}
	if err == nil && !t.secret {
		err = checkOwner(socket)
	}
	if err != nil {
		socket.Close()
		return nil, err
	}
	return conn, nil
}

// A dialedConn is the consumer's end of a connection.
type dialedConn struct {
	*tls.Conn
	socket net.Conn
	early  []byte // read by awaitVerdict
}

func (c *dialedConn) awaitVerdict(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { c.socket.Close() })()
	c.early = make([]byte, 1)
	_, err := io.ReadFull(c.Conn, c.early)
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" {
		return fmt.Errorf("%w: it does not accept this host's secret, although this host accepts its", ErrUnauthorized)
	}
	return err
}

func (c *dialedConn) Read(b []byte) (int, error) {
	if n := copy(b, c.early); n > 0 {
		c.early = nil
		return n, nil
	}
	return c.Conn.Read(b)
}

func (t *Trust) allow(to netip.Addr) error {
	switch {
	case !t.secret && !to.IsLoopback():
		return fmt.Errorf("%w: a host without a secret dials only loopback", ErrUnauthorized)
	case len(t.networks) > 0 && !slices.ContainsFunc(t.networks, func(n netip.Prefix) bool { return n.Contains(to) }):
		return fmt.Errorf("%w: the address is outside allowed_networks", ErrUnauthorized)
	}
	return nil
}

func (t *Trust) accept(c net.Conn) (net.Conn, error) {
	authenticated := tls.Server(c, t.tls)
	err := authenticated.Handshake() // the gate has set a deadline
	if err == nil && !t.secret {
		if err = checkOwner(c); errors.Is(err, ErrUnauthorized) {
			// The other end is making the same check on us. It needs our socket to stay open for that, or it could
			// not tell its operator why it was refused.
			_, _ = io.CopyN(io.Discard, c, 1)
		}
	}
	return authenticated, err
}

// ip returns the address in a resolved host:port. It is invalid, and so allowed nowhere, if there is none.
func ip(resolved string) netip.Addr {
	a, _ := netip.ParseAddrPort(resolved)
	return a.Addr().Unmap().WithZone("")
}
