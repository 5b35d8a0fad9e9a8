// Package client talks to `kvhaul serve` as an engine does: over HTTP and the arena socket.
package client

import (
	"bytes"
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
	incarnation string
	arena       *arena.Mapping
}

// Connect maps the arena of the sidecar at socket. It fails at once if none is ready there.
func Connect(ctx context.Context, socket string) (*Client, error) {
	incarnation, mapping, err := mapArena(ctx, socket+api.ArenaSuffix)
	if err != nil {
		return nil, fmt.Errorf("getting the sidecar's arena: %w", err)
	}
	return &Client{http: httpClient(socket), incarnation: incarnation, arena: mapping}, nil
}

// Status asks the sidecar at socket for its status, without mapping its arena.
func Status(ctx context.Context, socket string) (api.Status, error) {
	c := &Client{http: httpClient(socket)}
	defer c.http.CloseIdleConnections()
	return c.Status(ctx)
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

// Close unmaps the arena.
func (c *Client) Close() error {
	c.http.CloseIdleConnections()
	return c.arena.Unmap()
}

// Offer lends blocks and returns the ticket to them.
func (c *Client) Offer(ctx context.Context, offer api.Offer) (api.Ticket, error) {
	var answer api.Offered
	err := c.call(ctx, http.MethodPost, "/v1/offers", offer, &answer)
	return answer.Ticket, err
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

func (c *Client) call(ctx context.Context, method, path string, body, answer any) error {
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
	response, err := c.http.Do(request)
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
