package stream

import (
	"context"
	"io"
	"net"

	"github.com/kvhaul/kvhaul/internal/plugin/proofs"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// The two ends of a stream.
const (
	consumerEnd = "consumer"
	producerEnd = "producer"
)

// agree follows the proof of the key. Each end sends one record, which says whether it would do without
// encryption. Only if both would does agree return nil, and the stream go on in the clear.
func (o options) agree(c net.Conn, session gate.Key, ours, theirs string) (*ciphers, error) {
	k := &ciphers{out: direction{secret: derive(session[:], ours)}, in: direction{secret: derive(session[:], theirs)}}
	var willing byte
	if !o.Encrypt || !o.EncryptLoopback && ipOf(c.RemoteAddr()).IsLoopback() {
		willing = 1
	}
	record := make([]byte, recordOverhead+1)
	say := func() error { _, err := c.Write(k.out.seal(nil, []byte{willing})); return err }
	hear := func() error { _, err := io.ReadFull(c, record); return err }
	steps := []func() error{say, hear}
	if ours == consumerEnd { // They take turns, since a stream need not have a buffer.
		steps = []func() error{hear, say}
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return nil, err
		}
	}
	wish, err := k.in.open(nil, record)
	if err != nil || willing&wish[0] == 1 {
		return nil, err
	}
	return k, nil
}

// accept is the producer's part of a stream's start. The gate has set a deadline.
func (t *transport) accept(c net.Conn) (net.Conn, error) {
	c = adopt(c)
	session, err := gate.Key(t.address.Key).Accept(c)
	if err != nil {
		return nil, err
	}
	k, err := t.agree(c, session, producerEnd, consumerEnd)
	if err != nil {
		return nil, err
	}
	return newSocket(c, k)
}

// handshake is the consumer's part.
func (t *transport) handshake(ctx context.Context, key gate.Key, address string) (*socket, error) {
	c, err := t.network.Dial(ctx, address)
	if err != nil {
		return nil, dialError{err}
	}
	c = adopt(c)
	var k *ciphers
	err = proofs.Run(ctx, c, address, func() error {
		session, err := key.AnswerSession(c)
		if err == nil {
			k, err = t.agree(c, session, consumerEnd, producerEnd)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	s, err := newSocket(c, k)
	if err != nil {
		c.Close()
	}
	return s, err
}
