// Package gate guards a transport's listening socket. A [Key] in the transport's address lets it
// serve only the peers that its host has authenticated, and a [Server] keeps connections that
// have proven nothing from using up memory or descriptors. A [Pool] makes idle connections give way
// where descriptors are few.
package gate

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"io"
	"net"
	"slices"

	"github.com/kvhaul/kvhaul/internal/plugin/proofs"
)

// ErrWrongKey means that the other end does not know the key. To a dialer it means that someone
// else now listens at that address.
var ErrWrongKey = errors.New("the other end does not know the key")

// A Key is a random secret that both ends prove to know without sending it. The proof covers the
// start of a connection only: what follows is neither encrypted nor signed. For that, derive keys from
// the session key that [Key.Accept] and [Key.AnswerSession] return.
type Key [32]byte

// NewKey returns a random key.
func NewKey() (k Key) {
	rand.Read(k[:])
	return k
}

// nonce and proof are the two things sent, each of 32 bytes:
//
//	both:     their nonces, at the same time
//	dialer:   HMAC-SHA256(key, "dialer" + both nonces)
//	listener: HMAC-SHA256(key, "listener" + both nonces), or zeros for a wrong proof
const size = 32

func (k Key) proof(role string, listener, dialer []byte) []byte {
	mac := hmac.New(sha256.New, k[:])
	mac.Write(slices.Concat([]byte(role), listener, dialer))
	return mac.Sum(nil)
}

// session is known to both ends of one connection and to nobody else, and no other connection has it.
func (k Key) session(listener, dialer []byte) Key { return Key(k.proof("session", listener, dialer)) }

// Accept is the listener's half of the proof, on any stream. It returns the connection's session key.
// The caller sets the deadline, as a [Server] does.
func (k Key) Accept(conn io.ReadWriter) (session Key, err error) {
	nonce := NewKey()
	if _, err := conn.Write(nonce[:]); err != nil {
		return Key{}, err
	}
	answer := make([]byte, 2*size)
	if _, err := io.ReadFull(conn, answer); err != nil {
		return Key{}, err
	}
	if !hmac.Equal(answer[size:], k.proof("dialer", nonce[:], answer[:size])) {
		_, _ = conn.Write(make([]byte, size)) // best effort, so that the dialer can say what is wrong
		return Key{}, ErrWrongKey
	}
	_, err = conn.Write(k.proof("listener", nonce[:], answer[:size]))
	return k.session(nonce[:], answer[:size]), err
}

// Answer is the dialer's half of the proof, on any stream that may be read and written at once. The caller sets
// the deadline, and closes the stream after an error.
func (k Key) Answer(conn io.ReadWriter) error {
	_, err := k.AnswerSession(conn)
	return err
}

// AnswerSession is Answer, and also returns the connection's session key.
func (k Key) AnswerSession(conn io.ReadWriter) (session Key, err error) {
	challenge, proof, nonce := make([]byte, size), make([]byte, size), NewKey()
	// Neither end may wait for the other to begin. A QUIC listener hears of a stream only with its first byte,
	// and a pipe takes a byte only when the other end reads. After an error, closing the stream ends this write.
	sent := make(chan error, 1)
	go func() {
		_, err := conn.Write(nonce[:])
		sent <- err
	}()
	if _, err := io.ReadFull(conn, challenge); err != nil {
		return Key{}, err
	}
	if string(challenge) == ErrTurnedAway.Error() {
		return Key{}, ErrTurnedAway
	}
	if err := <-sent; err != nil {
		return Key{}, err
	}
	proofs.Answered.Add(1)
	isImpostor := proofs.Impostor.Load()
	if isImpostor {
		k = NewKey()
	}
	if _, err := conn.Write(k.proof("dialer", challenge, nonce[:])); err != nil {
		return Key{}, err
	}
	if _, err := io.ReadFull(conn, proof); err != nil || isImpostor {
		return Key{}, err // an impostor takes the session key that Accept returns with its error
	}
	if !hmac.Equal(proof, k.proof("listener", challenge, nonce[:])) {
		return Key{}, ErrWrongKey
	}
	return k.session(challenge, nonce[:]), nil
}

// Dial connects to a [Server] and goes through the proof. It gives up when ctx ends, also if the
// other end accepts and then says nothing. Afterwards ctx has no hold on the connection.
func (k Key) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	if err := proofs.Run(ctx, conn, address, func() error { return k.Answer(conn) }); err != nil {
		return nil, err
	}
	return conn, nil
}
