package stream

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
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
