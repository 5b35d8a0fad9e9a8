package peerlink

import (
	"crypto/tls"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func mustTrust(t *testing.T, secret string, networks ...netip.Prefix) *Trust {
	trust, err := NewTrust([]string{secret}, networks)
	require.NoError(t, err)
	return trust
}

// Nothing is dialed here: allow is the check that comes before a connection's first packet.
func TestWhichAddressesMayBeDialed(t *testing.T) {
	open, secret := mustTrust(t, ""), mustTrust(t, "s")
	fenced := mustTrust(t, "s", netip.MustParsePrefix("192.0.2.0/24"))
	for _, c := range []struct {
		trust   *Trust
		address string
		ok      bool
	}{
		{open, "127.0.0.1:1", true}, {open, "[::1]:1", true}, {open, "192.0.2.1:1", false}, {open, "nonsense", false},
		{secret, "192.0.2.1:1", true},
		{fenced, "192.0.2.1:1", true}, {fenced, "[::ffff:192.0.2.1]:1", true}, {fenced, "198.51.100.1:1", false}, {fenced, "127.0.0.1:1", false},
	} {
		assert.Equal(t, c.ok, c.trust.allow(ip(c.address)) == nil, c.address)
	}
}

func TestAProducerRefusesACertificateOfAnotherSecret(t *testing.T) {
	for theirs, want := range map[string]error{"one": nil, "two": ErrUnauthorized} {
		careless := mustTrust(t, theirs).tls.Clone()
		careless.VerifyConnection = nil
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		near, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer near.Close()
		far, err := l.Accept()
		require.NoError(t, err)
		defer far.Close()

		shaken := make(chan error, 1)
		go func() { shaken <- tls.Client(near, careless).Handshake() }()
		_, err = mustTrust(t, "one").accept(far)
		assert.ErrorIs(t, err, want)
		<-shaken
	}
}
