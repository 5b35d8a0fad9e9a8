package stream

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"
)

// A handshake does not show that a link works, since small packets pass where large ones do not. So before a
// stream takes another's place, and before an endpoint in doubt is used, it has to carry some zeros.

const (
	// replacementTest is a few jumbo frames. It is small because a read is waiting for it.
	replacementTest = 32 << 10

	// An endpoint that has failed must carry enduranceBytes without a pause, or as much as it can in
	// enduranceTime. A link that loses many packets gets a short test through now and then, but not this one.
	enduranceBytes = 8 << 20
	enduranceTime  = time.Second
)

var zeros [maxZeros]byte

// dialAndTest returns a stream to e that has passed the test.
func (c *conn) dialAndTest(ctx context.Context, e *endpoint, test func(*stream) error) (*stream, error) {
	s, err := c.dial(ctx, e)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { s.Close() })
	if err = test(s); !stop() {
		err = ctx.Err()
	}
	if err != nil {
		c.discard(s)
		return nil, err
	}
	return s, nil
}

// carry fetches so many zeros. It fails if no byte comes for the length of a pause.
func (s *stream) carry(size int, pause time.Duration) error {
	err := s.sendMessage(kindZeros, binary.BigEndian.AppendUint32(nil, uint32(size)))
	var from io.Reader = impatient{s.socket, pause}
	if s.ciphers != nil {
		records := newOpener(from, &s.ciphers.in)
		defer records.release()
		from = records
	}
	if err == nil {
		err = readAnswer(from, size)
	}
	if err == nil {
		_, err = io.CopyN(io.Discard, from, int64(size))
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("it connects, but its payload stops for %s: the link loses packets, or drops large ones, so compare the MTUs along it", pause)
	}
	return errors.Join(err, s.SetReadDeadline(time.Time{}))
}

// endure is the test of an endpoint that has failed.
func (s *stream) endure() error {
	for began, left := time.Now(), enduranceBytes; left > 0 && time.Since(began) < enduranceTime; left -= maxZeros {
		if err := s.carry(maxZeros, s.endpoint.patience()); err != nil {
			return err
		}
	}
	return nil
}

// impatient reads from a socket that must not pause for long.
type impatient struct {
	socket *socket
	pause  time.Duration
}

func (r impatient) Read(p []byte) (int, error) {
	if err := r.socket.SetReadDeadline(time.Now().Add(r.pause)); err != nil {
		return 0, err
	}
	return r.socket.Read(p)
}
