package sidecar

import (
	"bytes"
	"io"
	"net/http"
	"runtime"

	"golang.org/x/sync/semaphore"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

const (
	maxBody = 16 << 20
	// The limit on connections bounds the memory of small bodies, and bodyBudget that of all others.
	smallBody  = 64 << 10
	bodyBudget = 3 * maxBody
)

var (
	errTooLarge = &api.Error{Code: api.TooLarge, Message: "the body is over 16 MiB"}
	errNoRoom   = &api.Error{Code: api.Busy, Message: "48 MiB of large bodies are arriving already: send it again"}
)

// A bodyReader reads requests' bodies within a bound on their memory.
type bodyReader struct {
	arriving *semaphore.Weighted
	decoding *semaphore.Weighted // is smaller, since decoding takes several times a body's size
}

func newBodyReader() *bodyReader {
	return &bodyReader{arriving: semaphore.NewWeighted(bodyBudget), decoding: semaphore.NewWeighted(maxBody)}
}

// decode fills the message that into points to from r's body.
func (b *bodyReader) decode(r *http.Request, into any) error {
	if r.ContentLength > maxBody {
		return errTooLarge
	}
	var body bytes.Buffer
	if err := readUpTo(&body, r.Body, smallBody); err != nil {
		return err
	} else if body.Len() < smallBody {
		return decodeMessage(body.Bytes(), into)
	}

	size := r.ContentLength
	if size < 0 { // it comes in chunks, and may be of any size
		size = maxBody
	}
	if !b.arriving.TryAcquire(size) {
		return errNoRoom
	}
	defer b.arriving.Release(size)
	body.Grow(int(size) - body.Len() + bytes.MinRead)
	if err := readUpTo(&body, r.Body, maxBody+1); err != nil {
		return err
	} else if body.Len() > maxBody {
		return errTooLarge
	}

	if err := b.decoding.Acquire(r.Context(), int64(body.Len())); err != nil {
		return err // the client has gone
	}
	defer b.decoding.Release(int64(body.Len()))
	if body.Len() > maxBody/4 {
		runtime.GC() // frees the last large body's numbers, up to 64 MiB, before this one's are allocated
	}
	return decodeMessage(body.Bytes(), into)
}

// readUpTo reads until body has size bytes, or the request has no more.
func readUpTo(body *bytes.Buffer, from io.Reader, size int) error {
	if _, err := body.ReadFrom(io.LimitReader(from, int64(size-body.Len()))); err != nil {
		return invalidf("the body did not arrive whole: %v", err)
	}
	return nil
}
