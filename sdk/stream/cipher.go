package stream

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

// An encrypted stream is a series of records. Each is the length of its plaintext (32 bits,
// big-endian), and then that plaintext sealed with AES-128-GCM, with the length as additional data.
const (
	lengthSize     = 4
	recordOverhead = lengthSize + 16
	maxPlaintext   = 64 << 10

	// recordsPerKey keeps what one key encrypts to 64 GiB, far below GCM's limit.
	recordsPerKey = 1 << 20
)

// errDamaged means that a record is not as the other end sealed it.
var errDamaged = errors.New("an encrypted record was changed on its way")

// A direction is the cipher of all that one end of a stream sends. Its first key follows from the
// session key, to which both ends have added fresh randomness, and a record's nonce is its number. So no
// key and nonce are ever used twice, and a record that is repeated, dropped or moved does not open.
type direction struct {
	secret  []byte
	aead    cipher.AEAD
	records uint64
	nonce   [12]byte
}

func derive(secret []byte, purpose string) []byte {
	mac := hmac.New(sha256.New, secret)
	mac.Write([]byte("kvhaul stream " + purpose))
	return mac.Sum(nil)
}

// next sets the key and the nonce for the next record.
func (d *direction) next() {
	if d.records%recordsPerKey == 0 {
		d.secret = derive(d.secret, "next")
		block, _ := aes.NewCipher(derive(d.secret, "key")[:16]) // the size is valid
		d.aead, _ = cipher.NewGCM(block)                        // and so is AES
	}
	binary.BigEndian.PutUint64(d.nonce[4:], d.records)
	d.records++
}

// seal appends a record to dst. The plaintext may already lie where its ciphertext will.
func (d *direction) seal(dst, plaintext []byte) []byte {
	d.next()
	dst = binary.BigEndian.AppendUint32(dst, uint32(len(plaintext)))
	return d.aead.Seal(dst, d.nonce[:], plaintext, dst[len(dst)-lengthSize:])
}

// open appends a record's plaintext to dst, which may be where its ciphertext lies.
func (d *direction) open(dst, record []byte) ([]byte, error) {
	d.next()
	plaintext, err := d.aead.Open(dst, d.nonce[:], record[lengthSize:], record[:lengthSize])
	if err != nil {
		return nil, errDamaged
	}
	return plaintext, nil
}

// ciphers are those of one end of an encrypted stream.
type ciphers struct{ out, in direction }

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
	stop := context.AfterFunc(ctx, func() { c.Close() })
	var k *ciphers
	session, err := key.AnswerSession(c)
	if err == nil {
		k, err = t.agree(c, session, consumerEnd, producerEnd)
	}
	if !stop() {
		err = ctx.Err()
	}
	var s *socket
	if err == nil {
		s, err = newSocket(c, k)
	}
	if err != nil {
		c.Close()
		if isAny(err, io.EOF, io.ErrUnexpectedEOF) {
			err = fmt.Errorf("it closed the connection (%w)", err)
		}
		return nil, fmt.Errorf("proving the key to %s: %w", address, err)
	}
	return s, nil
}
