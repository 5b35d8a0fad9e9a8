package sidecar

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// silentPeer returns an address that takes connections and says nothing.
func silentPeer(t testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.6:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener.Addr().String()
}

func (s *handler) try(method, target string, body io.Reader) *httptest.ResponseRecorder {
	request, answer := httptest.NewRequest(method, target, body), httptest.NewRecorder()
	request.Header.Set(api.IncarnationHeader, s.incarnation)
	s.ServeHTTP(answer, request)
	return answer
}

func TestUnknownCallsAreRefusedInJSON(t *testing.T) {
	s := openHandler(t)
	answer := s.try("GET", "/v2/status", nil)
	assert.Equal(t, http.StatusNotFound, answer.Code)
	assert.Contains(t, answer.Body.String(), `{"error":{"code":"invalid"`)
	answer = s.try("GET", "/v1/pulls", nil)
	assert.Equal(t, http.StatusMethodNotAllowed, answer.Code)
	assert.Equal(t, "POST", answer.Header().Get("Allow"))
}

func TestTheLimitOnBodies(t *testing.T) {
	s := openHandler(t)
	padded := func(size int) io.Reader { // of a length that the request does not announce
		body := fmt.Sprintf(`{"id": "%d", "blocks": [1], "tokens": 1}`, size)
		return io.MultiReader(strings.NewReader(body + strings.Repeat(" ", size-len(body))))
	}
	for size, want := range map[int]int{smallBody: 201, smallBody + 1: 201, maxBody: 201, maxBody + 1: 413} {
		assert.Equal(t, want, s.try("POST", "/v1/offers", padded(size)).Code, size)
	}

	server := httptest.NewServer(s)
	defer server.Close()
	for name, sent := range map[string]int{"before any of it is sent": 0, "to a client that sends it all first": 2 * maxBody} {
		conn, err := net.Dial("tcp", server.Listener.Addr().String())
		require.NoError(t, err)
		defer conn.Close()
		require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
		_, err = fmt.Fprintf(conn, "POST /v1/offers HTTP/1.1\r\nHost: k\r\n%s: %s\r\nContent-Length: %d\r\n\r\n%s",
			api.IncarnationHeader, s.incarnation, 2*maxBody, make([]byte, sent))
		require.NoError(t, err, name)
		answer, err := http.ReadResponse(bufio.NewReader(conn), nil)
		require.NoError(t, err, name)
		assert.Equal(t, http.StatusRequestEntityTooLarge, answer.StatusCode, name)
	}
}

func TestTheLimitOnPeers(t *testing.T) {
	s := openHandler(t)
	hold := func(id string, peers int) *httptest.ResponseRecorder {
		tickets := make([]string, peers)
		for i := range tickets { // outside the allowed networks, so none is dialled
			tickets[i] = fmt.Sprintf(`{"address": "127.0.0.7:%d", "key": "%032d"}`, 1+i, 0)
		}
		return s.try("POST", "/v1/holds", strings.NewReader(fmt.Sprintf(`{"id": %q, "tickets": [%s]}`, id, strings.Join(tickets, ","))))
	}
	require.NoError(t, s.host.Hold(host.Hold{ID: "first", Tickets: []host.Ticket{{Address: silentPeer(t), Key: strings.Repeat("0", 32)}}}))
	assert.Equal(t, http.StatusBadRequest, hold("too many tickets", 1025).Code)
	assert.Equal(t, http.StatusTooManyRequests, hold("one peer too many", 1024).Code)
	assert.Equal(t, http.StatusAccepted, hold("as many as can be", 1023).Code)
}

func TestShutdownWaitsForTheAcknowledgement(t *testing.T) {
	s := openHandler(t)
	_, err := s.host.Offer(host.Offer{ID: "r", Blocks: []int{1}, Tokens: 1})
	require.NoError(t, err)
	s.host.Drain(t.Context())

	assert.Contains(t, s.try("GET", "/v1/events", nil).Body.String(), `"code":"shutdown"`)
	short, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	s.awaitAcknowledgement(short)
	assert.Error(t, short.Err(), "reading an event does not acknowledge it")

	long, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	go s.try("GET", "/v1/events?after=1", nil)
	s.awaitAcknowledgement(long)
	assert.NoError(t, long.Err())
}

// FuzzCalls checks that a body is either accepted and ends in one event, or refused and changes nothing.
func FuzzCalls(f *testing.F) {
	for _, body := range validBodies {
		for call := range uint8(3) {
			f.Add(call, body)
		}
	}
	s := openHandler(f)
	var seq uint64
	f.Fuzz(func(t *testing.T, call uint8, body string) {
		path := []string{"/v1/offers", "/v1/holds", "/v1/pulls"}[call%3]
		r := routes[slices.IndexFunc(routes, func(r route) bool { return r.path == path })]
		// Only a loopback address that the host does not allow gets through, so nothing is resolved or dialled.
		var named struct{ Tickets []api.Ticket }
		_ = json.Unmarshal([]byte(body), &named) // the handler refuses what this cannot read
		for _, ticket := range named.Tickets {
			if !strings.HasPrefix(ticket.Address, "127.0.0.7:") {
				t.Skip()
			}
		}

		answer := s.try(r.method, r.path, strings.NewReader(body))
		if answer.Code != r.success {
			require.Equal(t, http.StatusBadRequest, answer.Code, answer.Body.String())
		} else {
			var request struct{ ID string }
			require.NoError(t, json.Unmarshal([]byte(body), &request))
			s.host.Cancel(request.ID)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			event, err := s.host.Next(ctx)
			require.NoError(t, err)
			seq++
			require.Equal(t, []any{seq, request.ID}, []any{event.Seq, event.ID})
		}
		require.Zero(t, s.host.Status().Live)
	})
}
