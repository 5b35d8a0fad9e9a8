package stream

import (
	"encoding/binary"
	"io"
	"sync"
)

const (
	// recordBuffer is what one system call moves of an encrypted stream. It stays in the core's cache.
	recordBuffer = 4 * (maxPlaintext + recordOverhead)
	// A piece of at least ownRecord bytes is sealed straight from the arena, and usually opened straight
	// into the other. Shorter ones are first gathered, since each record has a cost of its own.
	ownRecord = 4096
)

var (
	sealers = sync.Pool{New: func() any { return new(sealer) }}
	openers = sync.Pool{New: func() any { return new(opener) }}
)

// A sealer sends one message over an encrypted stream.
type sealer struct {
	socket   *socket
	sealed   int // the bytes of whole records at the start of buffer
	gathered int // the plaintext that lies in place for the next record
	vector   vector
	buffer   [recordBuffer]byte
}

// newSealer must be followed by finish.
func newSealer(s *socket) *sealer {
	w := sealers.Get().(*sealer)
	w.socket, w.sealed, w.gathered = s, 0, 0
	return w
}

func (w *sealer) write(pieces ...[]byte) error {
	for i, p := range pieces {
		if i+lookahead < len(pieces) {
			later := pieces[i+lookahead]
			prefetch(&later[0], min(len(later), packBelow))
		}
		for len(p) > 0 {
			if w.gathered == maxPlaintext || len(p) >= ownRecord {
				w.sealGathered()
			}
			if w.gathered == 0 && w.sealed+maxPlaintext+recordOverhead > recordBuffer {
				if err := w.flush(); err != nil {
					return err
				}
			}
			n := min(len(p), maxPlaintext-w.gathered)
			if len(p) >= ownRecord {
				w.seal(p[:n])
			} else {
				w.gathered += copy(w.buffer[w.sealed+lengthSize+w.gathered:], p[:n])
			}
			p = p[n:]
		}
	}
	return nil
}

func (w *sealer) seal(plaintext []byte) {
	w.sealed = len(w.socket.ciphers.out.seal(w.buffer[:w.sealed], plaintext))
}

func (w *sealer) sealGathered() {
	if w.gathered > 0 {
		w.seal(w.buffer[w.sealed+lengthSize:][:w.gathered])
		w.gathered = 0
	}
}

func (w *sealer) flush() error {
	w.sealGathered()
	records := w.buffer[:w.sealed]
	if w.sealed = 0; len(records) == 0 {
		return nil
	}
	return w.socket.send(w.vector.of(records), nil)
}

// finish sends the rest, unless the message has failed with err.
func (w *sealer) finish(err error) error {
	defer sealers.Put(w)
	if err != nil {
		return err
	}
	return w.flush()
}

// An opener receives one message from an encrypted stream. It reads ahead, which is safe because
// nothing follows a message until it has been answered. Only authentic bytes count as landed.
type opener struct {
	from       io.Reader
	cipher     *direction
	start, end int    // of the bytes in buffer that have not been opened
	plaintext  []byte // opened in buffer, and not yet taken
	buffer     [recordBuffer]byte
}

// newOpener must be followed by release.
func newOpener(from io.Reader, cipher *direction) *opener {
	r := openers.Get().(*opener)
	r.from, r.cipher, r.start, r.end, r.plaintext = from, cipher, 0, 0, nil
	return r
}

func (r *opener) release() { openers.Put(r) }

// need reads until buffer has n bytes from start.
func (r *opener) need(n int) error {
	if r.end-r.start >= n {
		return nil
	}
	if r.start == r.end || r.start+n > recordBuffer {
		r.start, r.end = 0, copy(r.buffer[:], r.buffer[r.start:r.end])
	}
	read, err := io.ReadAtLeast(r.from, r.buffer[r.end:], r.start+n-r.end)
	r.end += read
	return err
}

// open opens the next record. If that fits in dst it goes there, and open returns its length. Otherwise
// it becomes r.plaintext.
func (r *opener) open(dst []byte) (int, error) {
	if err := r.need(lengthSize); err != nil {
		return 0, err
	}
	length := int(binary.BigEndian.Uint32(r.buffer[r.start:]))
	if length == 0 || length > maxPlaintext {
		return 0, errDamaged
	}
	err := r.need(length + recordOverhead)
	if err != nil {
		return 0, err
	}
	record := r.buffer[r.start:][:length+recordOverhead]
	if r.start += len(record); length > len(dst) {
		r.plaintext, err = r.cipher.open(record[lengthSize:lengthSize], record)
		return 0, err
	}
	dst, err = r.cipher.open(dst[:0:length], record)
	return len(dst), err
}

func (r *opener) Read(p []byte) (int, error) {
	if len(r.plaintext) == 0 {
		if _, err := r.open(nil); err != nil {
			return 0, err
		}
	}
	n := copy(p, r.plaintext)
	r.plaintext = r.plaintext[n:]
	return n, nil
}

// fill reads until all of pieces are full, and tells landed of each stretch. It uses pieces up.
func (r *opener) fill(pieces [][]byte, landed func(n int)) (err error) {
	for len(pieces) > 0 && err == nil {
		whole, n := 0, 0
		for whole < len(pieces) && n+len(pieces[whole]) <= len(r.plaintext) {
			whole, n = whole+1, n+len(pieces[whole])
		}
		switch {
		case whole > 0:
			scatter(pieces[:whole], r.plaintext[:n])
			pieces, r.plaintext = pieces[whole:], r.plaintext[n:]
			landed(n)
			continue
		case len(r.plaintext) > 0:
			n, err = r.Read(pieces[0])
		default:
			n, err = r.open(pieces[0])
		}
		if pieces[0] = pieces[0][n:]; len(pieces[0]) == 0 {
			pieces = pieces[1:]
		}
		landed(n)
	}
	return err
}
