// Package client talks to `kvhaul serve` as an engine does: over HTTP and the arena socket.
package client

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// A Client is bound to one incarnation of a sidecar. A call that is refused returns an
// [*api.Error]; after the code [api.Restarted], close the client and connect again.
// Its methods may be called concurrently.
type Client struct {
	http        *http.Client
	socket      string
	incarnation string
	arena       *arena.Mapping

	// Set if it is attached.
	lifeline net.Conn
	token    string
}

// Connect maps the arena of the sidecar at socket. It fails at once if none is ready there.
func Connect(ctx context.Context, socket string) (*Client, error) {
	incarnation, mapping, err := mapArena(ctx, socket+api.ArenaSuffix)
	if err != nil {
		return nil, fmt.Errorf("getting the sidecar's arena: %w", err)
	}
	return &Client{http: httpClient(socket), socket: socket, incarnation: incarnation, arena: mapping}, nil
}

// Attach makes this client the sidecar's engine until Close. It comes before any other call.
func (c *Client) Attach(ctx context.Context, name string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	var answer api.Attached
	err = c.callOn(ctx, func(r *http.Request) (*http.Response, error) {
		if err := r.Write(conn); err != nil {
			return nil, err
		}
		return http.ReadResponse(bufio.NewReader(conn), r)
	}, http.MethodPost, "/v1/attach", api.Attach{Name: name}, &answer)
	if !stop() || err != nil {
		conn.Close()
		return cmp.Or(ctx.Err(), err)
	}
	c.lifeline, c.token = conn, answer.Engine
	return nil
}

// Operate returns a client for the sidecar at socket that has no arena, and the sidecar's status.
func Operate(ctx context.Context, socket string) (*Client, api.Status, error) {
	c := &Client{http: httpClient(socket), socket: socket}
	status, err := c.Status(ctx)
	c.incarnation = status.Incarnation
	return c, status, err
}

// Status asks the sidecar at socket for its status, without mapping its arena.
func Status(ctx context.Context, socket string) (api.Status, error) {
	c, status, err := Operate(ctx, socket)
	return status, cmp.Or(err, c.Close())
}

func httpClient(socket string) *http.Client {
	return &http.Client{Transport: &http.Transport{
		MaxIdleConnsPerHost: 16,
		// The sidecar closes a connection that was never used, and a call must not race with that.
		IdleConnTimeout: time.Second,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
}

// Arena returns the cache's memory. It stays mapped until Close, even if the sidecar dies.
func (c *Client) Arena() []byte { return c.arena.Data }

// Incarnation names the sidecar that the arena belongs to.
func (c *Client) Incarnation() string { return c.incarnation }

// Close unmaps the arena. If the client is attached, the sidecar ends its requests.
func (c *Client) Close() error {
	if c.lifeline != nil {
		c.lifeline.Close()
	}
	c.http.CloseIdleConnections()
	if c.arena == nil {
		return nil
	}
	return c.arena.Unmap()
}

// Offer lends blocks and returns the ticket to them.
func (c *Client) Offer(ctx context.Context, offer api.Offer) (api.Ticket, error) {
	var answer api.Offered
	err := c.call(ctx, http.MethodPost, "/v1/offers", offer, &answer)
	return answer.Ticket, err
}

// Extend adds tokens to an open offer.
func (c *Client) Extend(ctx context.Context, offer api.Offer) error {
	return c.call(ctx, http.MethodPut, "/v1/offers/"+url.PathEscape(offer.ID), offer, nil)
}

// Hold keeps a request's leases alive until its Pull.
func (c *Client) Hold(ctx context.Context, hold api.Hold) error {
	return c.call(ctx, http.MethodPost, "/v1/holds", hold, nil)
}

// Pull starts to copy a request's tokens.
func (c *Client) Pull(ctx context.Context, pull api.Pull) error {
	return c.call(ctx, http.MethodPost, "/v1/pulls", pull, nil)
}

// Cancel asks for a request to end soon.
func (c *Client) Cancel(ctx context.Context, id string) error {
	return c.call(ctx, http.MethodDelete, "/v1/requests/"+url.PathEscape(id), nil, nil)
}

// Requests lists the requests that have not ended.
func (c *Client) Requests(ctx context.Context) ([]api.Request, error) {
	var answer api.Requests
	err := c.call(ctx, http.MethodGet, "/v1/requests", nil, &answer)
	return answer.Requests, err
}

// Events acknowledges the events numbered up to after, and waits up to wait for later ones.
func (c *Client) Events(ctx context.Context, after uint64, wait time.Duration) ([]api.Event, error) {
	var answer api.Events
	err := c.call(ctx, http.MethodGet, fmt.Sprintf("/v1/events?after=%d&wait_ms=%d", after, wait.Milliseconds()), nil, &answer)
	return answer.Events, err
}

// Status returns the state of whichever sidecar now has the socket.
func (c *Client) Status(ctx context.Context) (api.Status, error) {
	var status api.Status
	err := c.call(ctx, http.MethodGet, "/v1/status", nil, &status)
	return status, err
}

// Reload has the sidecar read its config again, and returns its status afterwards.
func (c *Client) Reload(ctx context.Context) (status api.Status, err error) {
	err = c.call(ctx, http.MethodPost, "/v1/reload", nil, &status)
	return status, err
}

// RestartTransport replaces one plugin's process.
func (c *Client) RestartTransport(ctx context.Context, name string) error {
	return c.call(ctx, http.MethodPost, "/v1/transports/"+url.PathEscape(name)+"/restart", nil, nil)
}

// SetDraining has the sidecar refuse new requests, or take them again.
func (c *Client) SetDraining(ctx context.Context, draining bool) error {
	return c.call(ctx, map[bool]string{true: http.MethodPost, false: http.MethodDelete}[draining], "/v1/drain", nil, nil)
}

func (c *Client) call(ctx context.Context, method, path string, body, answer any) error {
	return c.callOn(ctx, c.http.Do, method, path, body, answer)
}

func (c *Client) callOn(ctx context.Context, do func(*http.Request) (*http.Response, error), method, path string, body, answer any) error {
	var text []byte
	if body != nil {
		var err error
		if text, err = json.Marshal(body); err != nil {
			return err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://kvhaul"+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header.Set(api.IncarnationHeader, c.incarnation)
	if c.token != "" {
		request.Header.Set(api.EngineHeader, c.token)
	}
	response, err := do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if text, err = io.ReadAll(response.Body); err != nil {
		return fmt.Errorf("reading the answer to %s %s: %w", method, path, err)
	}

	if response.StatusCode >= http.StatusMultipleChoices {
		var refusal api.Refusal
		if json.Unmarshal(text, &refusal) != nil || refusal.Error == nil {
			return fmt.Errorf("%s %s was answered with %q", method, path, response.Status)
		}
		return refusal.Error
	}
	if answer == nil {
		return nil
	}
	return json.Unmarshal(text, answer)
}
