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
// secret derive a key that anyone can, which is why they stay on loopback.
type Trust struct {
	tls      *tls.Config
	secret   bool
	networks []netip.Prefix
}

// NewTrust returns the trust of a host with that secret, which may be empty. If any networks are
// given it dials only into those.
func NewTrust(secret string, networks []netip.Prefix) (*Trust, error) {
	seed, err := hkdf.Key(sha256.New, []byte("kvhaul:"+secret), nil, "side channel v1", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	key := ed25519.NewKeyFromSeed(seed)
	public := key.Public().(ed25519.PublicKey)
	cert, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, key)
	if err != nil {
		return nil, err
	}
	return &Trust{secret: secret != "", networks: networks, tls: &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{cert}, PrivateKey: key}},
		NextProtos:             []string{"h2"},
		SessionTicketsDisabled: true,
		// Names, dates and issuers mean nothing here. The key is checked below instead.
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if len(s.PeerCertificates) == 0 || !public.Equal(s.PeerCertificates[0].PublicKey) {
				return errOtherSecret
			}
			return nil
		},
	}}, nil
}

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
func (t *Trust) dial(ctx context.Context, address string) (net.Conn, error) {
	dialer := tls.Dialer{Config: t.tls, NetDialer: &net.Dialer{Control: func(_, resolved string, _ syscall.RawConn) error {
		return t.allow(ip(resolved))
	}}}
	return dialer.DialContext(ctx, "tcp", address)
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
	return authenticated, authenticated.Handshake() // the gate has set a deadline
}

// ip returns the address in a resolved host:port. It is invalid, and so allowed nowhere, if there is none.
func ip(resolved string) netip.Addr {
	a, _ := netip.ParseAddrPort(resolved)
	return a.Addr().Unmap().WithZone("")
}
