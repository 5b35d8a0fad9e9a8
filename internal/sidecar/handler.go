package sidecar

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// maxWait is the longest that a call for events waits, whatever it asks for.
const maxWait = 10 * time.Minute

// maxListBytes is where a list of requests is cut short. Only very long ids get there.
const maxListBytes = 15 << 20

// A handler serves the API of one host.
type handler struct {
	host        *host.Host
	incarnation string
	bodies      *bodyReader
	reloader    *reloader
	engine      atomic.Pointer[attachment] // the latest to attach, which may have gone
	handover    sync.RWMutex               // read-held by calls that give the host blocks, which a new engine waits for
	// polled gets a signal after each call that may have acknowledged events.
	polled chan struct{}
}

func newHandler(h *host.Host, config host.Config, reread Reread) *handler {
	return &handler{
		host: h, incarnation: h.Status().Incarnation, bodies: newBodyReader(), polled: make(chan struct{}, 1),
		reloader: &reloader{host: h, started: config, reread: reread},
	}
}

type route struct {
	method, path string
	success      int
	// serve returns the answer's body, which is nil if it has none. It gets the caller's view of the host.
	serve func(*handler, *host.Host, *http.Request) (any, error)
}

const (
	requestsPath = "/v1/requests/"
	offersPath   = "/v1/offers/"
	statusPath   = "/v1/status"
	restartPath  = "/v1/transports/{name}/restart"
)

// routes are matched by hand because a ServeMux cleans paths, which breaks an id such as ".." or "a//b".
var routes = []route{
	{http.MethodPost, "/v1/attach", http.StatusCreated, (*handler).attach},
	{http.MethodPost, "/v1/offers", http.StatusCreated, (*handler).offer},
	{http.MethodPut, offersPath + "{id}", http.StatusNoContent, (*handler).extend},
	{http.MethodPost, "/v1/holds", http.StatusAccepted, (*handler).hold},
	{http.MethodPost, "/v1/watches", http.StatusAccepted, (*handler).watch},
	{http.MethodPost, "/v1/pulls", http.StatusAccepted, (*handler).pull},
	{http.MethodGet, "/v1/requests", http.StatusOK, (*handler).requests},
	{http.MethodDelete, requestsPath + "{id}", http.StatusNoContent, (*handler).cancel},
	{http.MethodGet, "/v1/events", http.StatusOK, (*handler).events},
	{http.MethodGet, statusPath, http.StatusOK, (*handler).status},
	{http.MethodPost, "/v1/reload", http.StatusOK, (*handler).reload},
	{http.MethodPost, restartPath, http.StatusAccepted, (*handler).restartTransport},
	{http.MethodPost, "/v1/drain", http.StatusNoContent, (*handler).drain},
	{http.MethodDelete, "/v1/drain", http.StatusNoContent, (*handler).drain},
}

// routeOf returns a path with the name of its parameter in place of the value, and that value.
func routeOf(path string) (route, parameter string) {
	for _, prefix := range []string{requestsPath, offersPath} {
		if id, ok := strings.CutPrefix(path, prefix); ok {
			return prefix + "{id}", id
		}
	}
	if rest, ok := strings.CutPrefix(path, "/v1/transports/"); ok && strings.HasSuffix(rest, "/restart") {
		return restartPath, strings.TrimSuffix(rest, "/restart")
	}
	return path, ""
}

func (s *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	path, _ := routeOf(r.URL.Path)
	var allowed []string
	for _, route := range routes {
		if route.path != path {
			continue
		}
		if route.method != r.Method {
			allowed = append(allowed, route.method)
			continue
		}
		if answer, err := s.serve(route, r); err != nil {
			refusal := refusalOf(err)
			refuse(w, r, statuses[refusal.Code], refusal)
		} else if a, ok := answer.(*attachment); ok {
			a.hold(w, route.success)
		} else {
			reply(w, route.success, answer)
		}
		return
	}
	if allowed != nil {
		w.Header().Set("Allow", strings.Join(allowed, ", "))
		refuse(w, r, http.StatusMethodNotAllowed, &api.Error{Code: api.Invalid, Message: path + " takes " + strings.Join(allowed, " or ")})
		return
	}
	refuse(w, r, http.StatusNotFound, &api.Error{Code: api.Invalid, Message: fmt.Sprintf("this sidecar has no call at %.100q", path)})
}

func (s *handler) serve(route route, r *http.Request) (any, error) {
	switch given := r.Header.Get(api.IncarnationHeader); {
	case route.path == statusPath:
		return route.serve(s, s.host, r)
	case given == s.incarnation:
		caller, err := s.caller(r)
		if err != nil {
			return nil, err
		}
		return route.serve(s, caller, r)
	case given == "":
		return nil, invalidf("the header %s is missing: send the line that came with the arena", api.IncarnationHeader)
	}
	return nil, &api.Error{Code: api.Restarted, Message: "the sidecar has restarted and has a new arena: fail the requests that were outstanding and map it again"}
}

func (*handler) cancel(caller *host.Host, r *http.Request) (any, error) {
	_, id := routeOf(r.URL.Path)
	caller.Cancel(id)
	return nil, nil
}

func (*handler) requests(caller *host.Host, _ *http.Request) (any, error) {
	live, bytes := caller.Requests(), 0
	for i, r := range live {
		text, _ := json.Marshal(r) // strings cannot fail
		if bytes += len(text) + 1; bytes > maxListBytes {
			return api.Requests{Requests: live[:i]}, nil
		}
	}
	return api.Requests{Requests: live}, nil
}

func (s *handler) status(caller *host.Host, _ *http.Request) (any, error) {
	status := caller.Status()
	if refusal := s.reloader.refusal.Load(); refusal != nil {
		status.Warnings = append(status.Warnings, "the last reload was refused, so the config file is not in force: "+*refusal)
	}
	return status, nil
}

func (s *handler) events(caller *host.Host, r *http.Request) (any, error) {
	after, wait, err := parsePoll(r.URL.RawQuery)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), wait)
	defer cancel()
	events, err := caller.Events(ctx, after)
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
	out := api.Event{Seq: e.Seq, ID: e.ID, Op: e.Op, Status: api.OK, Code: string(e.Code), Cause: e.Cause, Transport: e.Transport, Note: e.Note}
	if !e.OK() {
		out.Status = api.Failed
	}
	if e.Op == "pull" {
		ms := func(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }
		out.Peers, out.MS = e.Peers, &api.Times{Wait: ms(e.Times.Wait), Read: ms(e.Times.Read), Confirm: ms(e.Times.Confirm), Total: ms(e.Times.Total)}
	}
	if e.Op == "pull" && e.OK() {
		out.Bytes = &e.Bytes
	} else if out.InvalidGroups = e.InvalidGroups; e.Op == "pull" && e.InvalidGroups == nil {
		out.InvalidBlocks = append([]int{}, e.InvalidBlocks...)
	}
	return out
}

// awaitAcknowledgement returns when a drained host has no event left to give, or ctx ends.
func (s *handler) awaitAcknowledgement(ctx context.Context) {
	for {
		left, _ := s.host.Events(ctx, 0)
		if a := s.engine.Load(); a != nil && len(left) == 0 {
			left, _ = a.view.Events(ctx, 0)
		}
		if len(left) == 0 {
			return
		}
		select {
		case <-s.polled:
		case <-ctx.Done():
			return
		}
	}
}
