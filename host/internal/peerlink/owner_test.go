package peerlink

import (
	"crypto/tls"
	"io"
	"net"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// The dialer here is no host, and makes no check of its own.
func TestAProducerWithoutASecretRefusesAnotherUsersConnection(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("this test needs root, to make a socket of another user's")
	}
	trust, err := NewTrust([]string{""}, nil)
	require.NoError(t, err)
	for _, address := range []string{"127.0.0.1:0", "[::1]:0"} {
		l, err := net.Listen("tcp", address)
		if err != nil {
			t.Skip("this test needs loopback in both versions of IP: ", err)
		}
		defer l.Close()
		for uid, want := range map[int]error{0: nil, 4242: ErrUnauthorized} {
			go func() {
				runtime.LockOSThread() // for good, so that the thread ends with this goroutine
				_ = unix.Setfsuid(uid)
				if c, err := tls.Dial("tcp", l.Addr().String(), trust.tls); err == nil {
					for err == nil {
						_, err = c.Write([]byte("hello"))
					}
					c.Close()
				}
			}()
			c, err := l.Accept()
			require.NoError(t, err)
			_, err = trust.accept(c)
			require.ErrorIs(t, err, want)
			c.Close()
		}
	}
}

func TestAClosedSocketBelongsToNobody(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	far, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	c, err := l.Accept()
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, checkOwner(c))
	require.NoError(t, far.Close())
	require.ErrorIs(t, checkOwner(c), io.ErrUnexpectedEOF)
}
