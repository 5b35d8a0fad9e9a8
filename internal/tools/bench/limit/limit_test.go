package limit

import (
	"bytes"
	"math/rand/v2"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// A limit that moved fewer bytes than it counts would be too high, so each method is checked.
func sides(size int) (dst, src [][]byte) {
	to, from := make([]byte, 5<<20), make([]byte, 5<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(from)
	return Pieces([][]byte{to}, size, len(to)/size), Pieces([][]byte{from}, size, len(from)/size)
}

func TestEveryCopyMovesEveryPiece(t *testing.T) {
	for method := range Copies {
		for _, size := range []int{100, 4096, 2 << 20} {
			dst, src := sides(size)
			require.Positive(t, Copy(method, dst, src, 3))
			require.True(t, slices.EqualFunc(dst, src, bytes.Equal), "%s in pieces of %d", method, size)
		}
	}
}

func TestTCPMovesEveryPiece(t *testing.T) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer l.Close()
	var senders, receivers []*net.TCPConn
	for range 3 {
		sender, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
		require.NoError(t, err)
		defer sender.Close()
		receiver, err := l.AcceptTCP()
		require.NoError(t, err)
		defer receiver.Close()
		senders, receivers = append(senders, sender), append(receivers, receiver)
	}
	for i, size := range []int{100, 100, 4096, 4096, 2 << 20, 2 << 20} {
		dst, src := sides(size)
		sent := make(chan error, 1)
		go func() { sent <- Send(senders, slices.Clone(src), i%2 == 1 && CanSplice()) }()
		_, err := Receive(receivers, slices.Clone(dst))
		require.NoError(t, err)
		require.NoError(t, <-sent)
		require.True(t, slices.EqualFunc(dst, src, bytes.Equal), "pieces of %d", size)
	}
}
