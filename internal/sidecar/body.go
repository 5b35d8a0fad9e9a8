package sidecar

import (
	"bytes"
	"io"
	"net/http"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

const (
	maxBody = 16 << 20
	// Only maxLargeBodies bodies over smallBody are read at a time, which bounds their total memory.
	smallBody      = 128 << 10
	maxLargeBodies = 2
)

var errTooLarge = &api.Error{Code: api.TooLarge, Message: "the body is over 16 MiB"}

// A bodyReader reads requests' bodies within a bound on their memory.
type bodyReader struct{ largeSlots chan struct{} }

func newBodyReader() bodyReader { return bodyReader{make(chan struct{}, maxLargeBodies)} }

// decode fills the message that into points to from r's body.
func (b bodyReader) decode(r *http.Request, into any) error {
	if r.ContentLength > maxBody {
		return errTooLarge
	}
	var body bytes.Buffer
	n, err := body.ReadFrom(io.LimitReader(r.Body, smallBody))
	if err == nil && n == smallBody {
		b.largeSlots <- struct{}{} // the read timeout bounds how long a slot is held
		defer func() { <-b.largeSlots }()
		body.Grow(max(int(r.ContentLength)-smallBody, 0) + bytes.MinRead)
		_, err = body.ReadFrom(io.LimitReader(r.Body, maxBody+1-smallBody))
	}
	switch {
	case err != nil:
		return invalidf("the body did not arrive whole: %v", err)
	case body.Len() > maxBody:
		return errTooLarge
	}
	return decodeMessage(body.Bytes(), into)
}
