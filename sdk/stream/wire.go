package stream

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/kvhaul/kvhaul/sdk"
)

// After its start, a stream carries requests and their answers, one at a time, in records if it is
// encrypted: see cipher.go. Each begins with a header of eight bytes:
//
//	"kv", the version, the kind, and the length of what follows (32 bits, big-endian)
const (
	version    = 2
	headerSize = 8
)

type kind byte

const (
	kindRead    kind = 'r' // a request: an encoded plan
	kindZeros   kind = 'z' // a request: how many zeros to send, as a test of the link (32 bits, big-endian)
	kindData    kind = 'd' // the plan's segments, end to end, or the zeros
	kindRefusal kind = 'x' // a sentence, and then the end of the stream
	kindDamaged kind = 'c' // nothing: the request was damaged, and the stream ends
)

// The most that may follow each kind of header.
const (
	maxRead    = sdk.MaxEncodedPlan
	maxData    = 64 << 20
	maxRefusal = 1024
)

// maxZeros is the most that one request may ask for.
const maxZeros = 256 << 10

var errProtocol = errors.New("the other end broke the protocol")

func appendHeader(b []byte, k kind, length int) []byte {
	return binary.BigEndian.AppendUint32(append(b, 'k', 'v', version, byte(k)), uint32(length))
}

func appendMessage(b []byte, k kind, body []byte) []byte {
	return append(appendHeader(b, k, len(body)), body...)
}

func readHeader(r io.Reader) (k kind, length int, err error) {
	var h [headerSize]byte
	if _, err := io.ReadFull(r, h[:]); err != nil {
		return 0, 0, err
	}
	if h[0] != 'k' || h[1] != 'v' || h[2] != version {
		return 0, 0, fmt.Errorf("%w: %x is not a header of version %d", errProtocol, h, version)
	}
	return kind(h[3]), int(binary.BigEndian.Uint32(h[4:])), nil
}

// An order is what a request asks for: either a plan's segments or zeros.
type order struct {
	plan  sdk.Plan
	zeros int
}

// readRequest returns an order whose plan lies within regions. A fault of the request's is an errProtocol.
func readRequest(r io.Reader, regions []sdk.Region) (order, error) {
	k, length, err := readHeader(r)
	if err != nil {
		return order{}, err
	}
	if (k != kindRead || length > maxRead) && (k != kindZeros || length != 4) {
		return order{}, fmt.Errorf("%w: a request of kind %q and %d bytes", errProtocol, k, length)
	}
	// The buffer grows with what arrives, not with what is announced.
	body, err := io.ReadAll(io.LimitReader(r, int64(length)))
	if err != nil {
		return order{}, err
	}
	if len(body) < length {
		return order{}, io.ErrUnexpectedEOF
	}
	if k == kindZeros {
		n := int(binary.BigEndian.Uint32(body))
		return order{zeros: n}, checkSize(n, maxZeros)
	}
	plan, err := sdk.DecodePlan(body, regions)
	if err != nil {
		return order{}, fmt.Errorf("%w: %w", errProtocol, err)
	}
	return order{plan: plan}, checkSize(plan.Bytes(), maxData)
}

func checkSize(size, most int) error {
	if size == 0 || size > most {
		return fmt.Errorf("%w: a read of %d bytes, not from 1 to %d", errProtocol, size, most)
	}
	return nil
}

// readAnswer returns nil if what follows on r is the data of a plan of the given size.
func readAnswer(r io.Reader, size int) error {
	k, length, err := readHeader(r)
	switch {
	case err != nil:
		return err
	case k == kindData && length == size:
		return nil
	case k == kindDamaged:
		return errDamaged
	case k == kindRefusal && length <= maxRefusal:
		reason := make([]byte, length)
		if _, err := io.ReadFull(r, reason); err != nil {
			return err
		}
		return fmt.Errorf("the peer refused the read: %q", reason)
	}
	return fmt.Errorf("%w: an answer of kind %q and %d bytes to a read of %d", errProtocol, k, length, size)
}
