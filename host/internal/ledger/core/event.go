package core

import (
	"errors"
	"fmt"
	"time"
)

// The failure codes. Package host exports and documents each as a host.Code, in event.go.
const (
	Cancelled      = "cancelled"
	Shutdown       = "shutdown"
	Timeout        = "timeout"
	Stalled        = "stalled"
	PluginCrashed  = "plugin_crashed"
	PeerLost       = "peer_lost"
	Incompatible   = "incompatible"
	Unauthorized   = "unauthorized"
	NoTransport    = "no_transport"
	LeaseExpired   = "lease_expired"
	Abandoned      = "abandoned"
	Corrupt        = "corrupt"
	TransportError = "transport_error"
	Unfenced       = "unfenced"
	Busy           = "busy"
)

// The reasons for which a call is refused, which package host documents.
var (
	ErrInvalid  = errors.New("invalid request")
	ErrConflict = errors.New("conflict")
	ErrBusy     = errors.New("the host is busy")
	ErrShutdown = errors.New("the host is shutting down")
)

type drainingError struct{}

func (drainingError) Error() string {
	return "the host is drained, and takes no new request until that is undone"
}
func (drainingError) Unwrap() error { return ErrShutdown }

// Codes lists the failures that an offer or a pull can have.
func Codes(op string) []string {
	if op == "offer" {
		return []string{Cancelled, Shutdown, LeaseExpired, Abandoned, Corrupt}
	}
	return []string{
		Cancelled, Shutdown, Timeout, Stalled, PluginCrashed, PeerLost, Incompatible, Unauthorized, NoTransport,
		LeaseExpired, Corrupt, TransportError, Unfenced, Busy,
	}
}

// An Event reports how a request ended. Its first fields are those of host.Event.
type Event struct {
	Seq         uint64
	ID, Op      string
	Code, Cause string
	Transport   string
	Bytes       int
	// Invalid has the blocks that a failed pull was to write, for each of its extents.
	Invalid []InvalidBlocks

	Peers []string // the addresses of a pull's producers
	Times Times
	// Served counts the bytes that an offer's consumers have confirmed, even if the offer then failed.
	Served int
	Note   string // from the other side's engine
}

// MaxNote bounds the bytes of a note.
const MaxNote = 4096

// Times says where the time of a pull went. host.Times documents its fields.
type Times struct{ Wait, Read, Confirm, Total time.Duration }

// InvalidBlocks are the blocks of one Extent, under the same Group.
type InvalidBlocks struct {
	Group  string
	Blocks []uint32
}

// Blocks counts the invalid blocks.
func (e *Event) Blocks() (n int) {
	for _, group := range e.Invalid {
		n += len(group.Blocks)
	}
	return n
}

// A Failure is why a request did not end ok. The zero value means that it has not failed.
type Failure struct{ Code, Cause string }

// Failf returns a failure with a formatted cause.
func Failf(code, format string, args ...any) Failure {
	return Failure{code, fmt.Sprintf(format, args...)}
}
