// Package api holds the messages of the sidecar's HTTP API, which docs/openapi.yaml describes.
package api

import (
	"errors"

	"github.com/kvhaul/kvhaul/host"
)

const (
	// IncarnationHeader names the sidecar that a call is meant for.
	IncarnationHeader = "Kvhaul-Incarnation"
	// EngineHeader has an attached engine's token, in each of its calls.
	EngineHeader = "Kvhaul-Engine"
	// ArenaSuffix follows the API socket's path in that of the socket that hands out the arena.
	ArenaSuffix = ".arena"
)

type (
	// A Ticket lets one request read an offer.
	Ticket = host.Ticket
	// A Request is one that has not ended.
	Request = host.Request
	// Status is the answer to GET /v1/status.
	Status = host.Status
)

// Attach is the body of POST /v1/attach.
type Attach struct {
	Name string `json:"name,omitempty"`
}

// Attached is the answer to an Attach.
type Attached struct {
	Engine string `json:"engine"`
}

// An Extent is a request's tokens in one group.
type Extent struct {
	Blocks []int `json:"blocks"`
	// Tokens is required in an offer. In a pull, nil stands for all that were offered.
	Tokens     *int `json:"tokens,omitempty"`
	SkipTokens int  `json:"skip_tokens,omitempty"`
	FirstBlock int  `json:"first_block,omitempty"`
}

// Offer is the body of POST /v1/offers. It has either Groups, or Blocks and Tokens.
type Offer struct {
	ID         string            `json:"id"`
	Blocks     []int             `json:"blocks,omitzero"`
	Tokens     int               `json:"tokens,omitempty"`
	SkipTokens int               `json:"skip_tokens,omitempty"`
	FirstBlock int               `json:"first_block,omitempty"`
	Groups     map[string]Extent `json:"groups,omitzero"`
	Key        string            `json:"key,omitempty"`
	Open       bool              `json:"open,omitempty"`
	PartOf     string            `json:"part_of,omitempty"`
	Note       string            `json:"note,omitempty"`
}

// An Extension is the body of PUT /v1/offers/{id}: an Offer that need not repeat its id.
type Extension struct {
	ID         string            `json:"id,omitempty"`
	Blocks     []int             `json:"blocks,omitzero"`
	Tokens     int               `json:"tokens,omitempty"`
	SkipTokens int               `json:"skip_tokens,omitempty"`
	FirstBlock int               `json:"first_block,omitempty"`
	Groups     map[string]Extent `json:"groups,omitzero"`
	Key        string            `json:"key,omitempty"`
	Open       bool              `json:"open,omitempty"`
	PartOf     string            `json:"part_of,omitempty"`
	Note       string            `json:"note,omitempty"`
}

// Offered is the answer to an Offer.
type Offered struct {
	Ticket Ticket `json:"ticket"`
}

// Hold is the body of POST /v1/holds.
type Hold struct {
	ID          string   `json:"id"`
	Tickets     []Ticket `json:"tickets"`
	TimeoutMS   int      `json:"timeout_ms,omitempty"`
	OfferWaitMS int      `json:"offer_wait_ms,omitempty"`
	PartOf      string   `json:"part_of,omitempty"`
	Note        string   `json:"note,omitempty"`
}

// Watch is the body of POST /v1/watches.
type Watch struct {
	ID   string `json:"id"`
	Hold string `json:"hold"`
}

// Pull is the body of POST /v1/pulls. It has either Groups or Blocks.
type Pull struct {
	ID      string   `json:"id"`
	Tickets []Ticket `json:"tickets"`
	Blocks  []int    `json:"blocks,omitzero"`
	// Tokens is nil for all that were offered.
	Tokens      *int              `json:"tokens,omitempty"`
	SkipTokens  int               `json:"skip_tokens,omitempty"`
	Groups      map[string]Extent `json:"groups,omitzero"`
	TimeoutMS   int               `json:"timeout_ms,omitempty"`
	OfferWaitMS int               `json:"offer_wait_ms,omitempty"`
	PartOf      string            `json:"part_of,omitempty"`
	Note        string            `json:"note,omitempty"`
}

// Requests is the answer to GET /v1/requests.
type Requests struct {
	Requests []Request `json:"requests"`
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
	// Bytes is there for every pull that ended ok, and one of the others for every one that failed.
	Bytes         *int             `json:"bytes,omitempty"`
	InvalidBlocks []int            `json:"invalid_blocks,omitzero"`
	InvalidGroups map[string][]int `json:"invalid_groups,omitzero"`
	// These are there for every pull.
	Peers []string `json:"peers,omitempty"`
	MS    *Times   `json:"ms,omitempty"`
	// Note is from the other side's engine.
	Note string `json:"note,omitempty"`
}

// Times is [host.Times] in milliseconds.
type Times struct {
	Wait    float64 `json:"wait"`
	Read    float64 `json:"read"`
	Confirm float64 `json:"confirm"`
	Total   float64 `json:"total"`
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
