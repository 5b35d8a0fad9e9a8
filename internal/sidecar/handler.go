package sidecar

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// maxWait is the longest that a call for events waits, whatever it asks for.
const maxWait = 10 * time.Minute

// A handler serves the API of one host.
type handler struct {
	host        *host.Host
	incarnation string
	bodies      bodyReader
	// polled gets a signal after each call that may have acknowledged events.
	polled chan struct{}
}

func newHandler(h *host.Host) *handler {
	return &handler{host: h, incarnation: h.Status().Incarnation, bodies: newBodyReader(), polled: make(chan struct{}, 1)}
}

type route struct {
	method, path string
	success      int
	// serve returns the answer's body, which is nil if it has none.
	serve func(*handler, *http.Request) (any, error)
}

const (
	requestsPath = "/v1/requests/"
	statusPath   = "/v1/status"
)

// routes are matched by hand because a ServeMux cleans paths, which breaks an id such as ".." or "a//b".
var routes = []route{
	{http.MethodPost, "/v1/offers", http.StatusCreated, (*handler).offer},
	{http.MethodPost, "/v1/holds", http.StatusAccepted, (*handler).hold},
	{http.MethodPost, "/v1/pulls", http.StatusAccepted, (*handler).pull},
	{http.MethodDelete, requestsPath + "{id}", http.StatusNoContent, (*handler).cancel},
	{http.MethodGet, "/v1/events", http.StatusOK, (*handler).events},
	{http.MethodGet, statusPath, http.StatusOK, (*handler).status},
}

func (s *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	path := r.URL.Path
	if strings.HasPrefix(path, requestsPath) {
		path = requestsPath + "{id}"
	}
	for _, route := range routes {
		if route.path != path {
			continue
		}
		if route.method != r.Method {
			w.Header().Set("Allow", route.method)
			refuse(w, r, http.StatusMethodNotAllowed, &api.Error{Code: api.Invalid, Message: path + " takes " + route.method})
		} else if answer, err := s.serve(route, r); err != nil {
			refusal := refusalOf(err)
			refuse(w, r, statuses[refusal.Code], refusal)
		} else {
			reply(w, route.success, answer)
		}
		return
	}
	refuse(w, r, http.StatusNotFound, &api.Error{Code: api.Invalid, Message: fmt.Sprintf("this sidecar has no call at %.100q", path)})
}

func (s *handler) serve(route route, r *http.Request) (any, error) {
	switch given := r.Header.Get(api.IncarnationHeader); {
	case route.path == statusPath, given == s.incarnation:
		return route.serve(s, r)
	case given == "":
		return nil, invalidf("the header %s is missing: send the line that came with the arena", api.IncarnationHeader)
	}
	return nil, &api.Error{Code: api.Restarted, Message: "the sidecar has restarted and has a new arena: fail the requests that were outstanding and map it again"}
}

func (s *handler) offer(r *http.Request) (any, error) {
	var o api.Offer
	if err := s.bodies.decode(r, &o); err != nil {
		return nil, err
	}
	ticket, err := s.host.Offer(host.Offer{ID: o.ID, Blocks: o.Blocks, Tokens: o.Tokens, SkipTokens: o.SkipTokens, Key: o.Key})
	return api.Offered{Ticket: ticket}, err
}

func (s *handler) hold(r *http.Request) (any, error) {
	var h api.Hold
	if err := s.bodies.decode(r, &h); err != nil {
		return nil, err
	}
	return nil, s.host.Hold(host.Hold{ID: h.ID, Tickets: h.Tickets, Timeout: milliseconds(h.TimeoutMS)})
}

func (s *handler) pull(r *http.Request) (any, error) {
	var p api.Pull
	if err := s.bodies.decode(r, &p); err != nil {
		return nil, err
	}
	pull := host.Pull{ID: p.ID, Tickets: p.Tickets, Blocks: p.Blocks, SkipTokens: p.SkipTokens, Timeout: milliseconds(p.TimeoutMS)}
	switch {
	case p.Tokens == nil:
	case *p.Tokens != 0:
		pull.Tokens = *p.Tokens
	case p.SkipTokens != 0:
		return nil, invalidf("skip_tokens is %d and tokens is 0: leave tokens out to pull all that were offered", p.SkipTokens)
	default:
		pull.SkipTokens = math.MaxInt32 // to the host, 0 tokens means all of them
	}
	return nil, s.host.Pull(pull)
}

// milliseconds saturates, so that a huge number cannot overflow to a valid duration.
func milliseconds(n int) time.Duration {
	const most = math.MaxInt64 / time.Millisecond
	return max(-most, min(time.Duration(n), most)) * time.Millisecond
}

func (s *handler) cancel(r *http.Request) (any, error) {
	s.host.Cancel(strings.TrimPrefix(r.URL.Path, requestsPath))
	return nil, nil
}

func (s *handler) status(*http.Request) (any, error) { return s.host.Status(), nil }

func (s *handler) events(r *http.Request) (any, error) {
	after, wait, err := parsePoll(r.URL.RawQuery)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), wait)
	defer cancel()
	events, err := s.host.Events(ctx, after)
	select {
	case s.polled <- struct{}{}:
	default:
	}
	// A poll that times out, or that acknowledges the last event of a drain, gets an empty list.
	if err != nil && !errors.Is(err, ctx.Err()) && !errors.Is(err, host.ErrShutdown) {
		return nil, err
	}
	answer := api.Events{Events: make([]api.Event, len(events))}
	for i, e := range events {
		answer.Events[i] = wireEvent(e)
	}
	return answer, nil
}

func parsePoll(rawQuery string) (after uint64, wait time.Duration, err error) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return 0, 0, invalidf("the query is malformed: %v", err)
	}
	for name, values := range query {
		n, err := strconv.ParseUint(values[0], 10, 63)
		switch {
		case name != "after" && name != "wait_ms":
			return 0, 0, invalidf("unknown parameter %.100q: the parameters are after and wait_ms", name)
		case err != nil || len(values) > 1:
			return 0, 0, invalidf("%s must be one whole number, 0 or more", name)
		case name == "after":
			after = n
		default:
			wait = min(milliseconds(int(n)), maxWait)
		}
	}
	return after, wait, nil
}

func wireEvent(e host.Event) api.Event {
	out := api.Event{Seq: e.Seq, ID: e.ID, Op: e.Op, Status: api.OK, Code: string(e.Code), Cause: e.Cause, Transport: e.Transport}
	if !e.OK() {
		out.Status = api.Failed
	}
	if e.Op == "pull" && e.OK() {
		out.Bytes = &e.Bytes
	} else if e.Op == "pull" {
		out.InvalidBlocks = append([]int{}, e.InvalidBlocks...)
	}
	return out
}

// awaitAcknowledgement returns when a drained host has no event left to give, or ctx ends.
func (s *handler) awaitAcknowledgement(ctx context.Context) {
	for {
		if left, _ := s.host.Events(ctx, 0); len(left) == 0 {
			return
		}
		select {
		case <-s.polled:
		case <-ctx.Done():
			return
		}
	}
}
