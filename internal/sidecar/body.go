package sidecar

import (
	"bytes"
	"io"
	"net/http"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

const (
	maxBody = 16 << 20
	// A body is read in pieces of smallBody. The limit on connections bounds the memory of those
	// being read, and bodyBudget that of the full ones.
	smallBody  = 64 << 10
	bodyBudget = 3 * maxBody
)

var (
	errTooLarge = &api.Error{Code: api.TooLarge, Message: "the body is over 16 MiB"}
	errNoRoom   = &api.Error{Code: api.Busy, Message: "too many large bodies are arriving at once, and this was the slowest: send it again"}
)

// A bodyReader reads requests' bodies within a bound on their memory. No body waits for another to
// arrive: each is charged only for what has come, and when the budget is spent the slowest is dropped.
type bodyReader struct {
	// decoding is weighted by a body's size, since decoding takes several times as much memory.
	decoding *semaphore.Weighted

	mu       sync.Mutex
	held     int          // bytes in all large bodies, also the whole ones
	arriving []*largeBody // in the order of their latest pieces
}

// A largeBody is guarded by its reader's lock while it is arriving.
type largeBody struct {
	pieces  [][]byte
	dropped bool
}

func newBodyReader() *bodyReader { return &bodyReader{decoding: semaphore.NewWeighted(maxBody)} }

// decode fills the message that into points to from r's body.
func (b *bodyReader) decode(r *http.Request, into any) error {
	if r.ContentLength > maxBody {
		return errTooLarge
	}
	var body largeBody
	defer b.release(&body)
	for size := 0; ; {
		piece, err := io.ReadAll(io.LimitReader(r.Body, smallBody))
		whole := len(piece) < smallBody
		switch size += len(piece); {
		case err != nil:
			return invalidf("the body did not arrive whole: %v", err)
		case size > maxBody:
			return errTooLarge
		case size < smallBody:
			return decodeMessage(piece, into)
		case !b.add(&body, piece, whole):
			return errNoRoom
		case whole:
			if err := b.decoding.Acquire(r.Context(), int64(size)); err != nil {
				return err // the client has gone
			}
			defer b.decoding.Release(int64(size))
			if size > maxBody/4 {
				runtime.GC() // or this one's 64 MiB of numbers would pile on the last one's
			}
			return decodeMessage(bytes.Join(body.pieces, nil), into)
		}
	}
}

// add gives body its next piece, and reports whether there was room for it.
func (b *bodyReader) add(body *largeBody, piece []byte, last bool) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if body.dropped {
		return false
	}
	body.pieces, b.held = append(body.pieces, piece), b.held+smallBody
	b.unlist(body)
	b.arriving = append(b.arriving, body)
	for b.held > bodyBudget {
		b.drop(b.arriving[0]) // in the end this is body itself
	}
	if last {
		b.unlist(body)
	}
	return !body.dropped
}

func (b *bodyReader) release(body *largeBody) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.drop(body)
}

func (b *bodyReader) drop(body *largeBody) {
	b.unlist(body)
	b.held -= len(body.pieces) * smallBody
	body.pieces, body.dropped = nil, true
}

func (b *bodyReader) unlist(body *largeBody) {
	b.arriving = slices.DeleteFunc(b.arriving, func(other *largeBody) bool { return other == body })
}
