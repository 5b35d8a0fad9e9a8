// Package api holds the messages of the sidecar's HTTP API, which docs/openapi.yaml describes.
package api

import (
	"errors"

	"github.com/kvhaul/kvhaul/host"
)

const (
	// IncarnationHeader names the sidecar that a call is meant for.
	IncarnationHeader = "Kvhaul-Incarnation"
	// ArenaSuffix follows the API socket's path in that of the socket that hands out the arena.
	ArenaSuffix = ".arena"
)

type (
	// A Ticket lets one request read an offer.
	Ticket = host.Ticket
	// Status is the answer to GET /v1/status.
	Status = host.Status
)

// Offer is the body of POST /v1/offers.
type Offer struct {
	ID         string `json:"id"`
	Blocks     []int  `json:"blocks"`
	Tokens     int    `json:"tokens"`
	SkipTokens int    `json:"skip_tokens,omitempty"`
	Key        string `json:"key,omitempty"`
}

// Offered is the answer to an Offer.
type Offered struct {
	Ticket Ticket `json:"ticket"`
}

// Hold is the body of POST /v1/holds.
type Hold struct {
	ID        string   `json:"id"`
	Tickets   []Ticket `json:"tickets"`
	TimeoutMS int      `json:"timeout_ms,omitempty"`
}

// Pull is the body of POST /v1/pulls.
type Pull struct {
	ID      string   `json:"id"`
	Tickets []Ticket `json:"tickets"`
	Blocks  []int    `json:"blocks"`
	// Tokens is nil for all that were offered.
	Tokens     *int `json:"tokens,omitempty"`
	SkipTokens int  `json:"skip_tokens,omitempty"`
	TimeoutMS  int  `json:"timeout_ms,omitempty"`
}

// Events is the answer to GET /v1/events.
type Events struct {
	Events []Event `json:"events"`
}

// An Event says how a request ended. Each request has exactly one.
type Event struct {
	Seq       uint64 `json:"seq"`
	ID        string `json:"id"`
	Op        string `json:"op"`
	Status    string `json:"status"`
	Code      string `json:"code,omitempty"`
	Cause     string `json:"cause,omitempty"`
	Transport string `json:"transport,omitempty"`
	// Bytes is there for every pull that ended ok, and InvalidBlocks for every one that failed.
	Bytes         *int  `json:"bytes,omitempty"`
	InvalidBlocks []int `json:"invalid_blocks,omitzero"`
}

// The values of Event.Status.
const (
	OK     = "ok"
	Failed = "failed"
)

// OK reports whether the request succeeded.
func (e Event) OK() bool { return e.Status == OK }

// Refusal is the body of every answer that is not a success.
type Refusal struct {
	Error *Error `json:"error"`
}

// An Error says why a call was refused.
type Error struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// The values of Error.Code.
const (
	Invalid   = "invalid"
	Conflict  = "conflict"
	Restarted = "restarted"
	TooLarge  = "too_large"
	Busy      = "busy"
	Shutdown  = "shutdown"
	Internal  = "internal"
)

func (e *Error) Error() string { return e.Code + ": " + e.Message }

// Code returns the code of a refusal, and "" for any other error.
func Code(err error) string {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return ""
}
