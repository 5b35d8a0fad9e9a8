package sidecar

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/sidecar/client"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// another returns another client of n's sidecar. Closing it twice is harmless.
func (n *node) another() *node {
	n.t.Helper()
	c, err := client.Connect(n.t.Context(), n.Socket)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { c.Close() })
	return &node{t: n.t, Host: &rig.Host{Client: c, Socket: n.Socket}}
}

// attach returns a new engine of n's sidecar, once the sidecar has seen the last one go.
func (n *node) attach(name string) *node {
	n.t.Helper()
	engine := n.another()
	testkit.Eventually(n.t, "the last engine's end", func() bool { return engine.status().Engine == "" })
	require.NoError(n.t, engine.Attach(n.t.Context(), name))
	return engine
}

// succession runs a test for each pair of an engine and the next. Either attaches, or only makes calls.
func succession(t *testing.T, test func(t *testing.T, join, follow func(*node) *node)) {
	ways := map[string]func(*node) *node{"attached": func(n *node) *node { return n.attach("engine") }, "not attached": (*node).another}
	for first, join := range ways {
		for second, follow := range ways {
			t.Run(first+", then "+second, func(t *testing.T) { test(t, join, follow) })
		}
	}
}

// skipEvents acknowledges what an earlier engine has left, as one that does not attach must.
func (n *node) skipEvents() {
	events, err := n.Events(n.t.Context(), 0, 0)
	require.NoError(n.t, err)
	for range events {
		assert.Equal(n.t, "cancelled", n.event().Code)
	}
}

func TestAnEarlierEnginesOfferCannotBePulled(t *testing.T) {
	t.Parallel()
	succession(t, func(t *testing.T, join, follow func(*node) *node) {
		producer, consumer := start(t, only("tcp")), start(t, only("tcp"))
		first := join(producer)
		ticket := first.offer("r")
		require.NoError(t, first.Client.Close())

		second := follow(producer)
		second.skipEvents()
		pattern.PoisonAll(second.Arena())
		assert.Equal(t, "lease_expired", consumer.pull("r", ticket).Code)
		move(second, consumer, "r") // its first event is its own, and the id is free
	})
}

func TestAnEngineIsLetInOnlyOnceAnEarlierOnesPullsWriteNoMore(t *testing.T) {
	t.Parallel()
	succession(t, func(t *testing.T, join, follow func(*node) *node) {
		plugin := faulty.New(t, "tcp", faulty.Scribble)
		producer := start(t, only("tcp"))
		consumer := start(t, object{"transports": []object{{"name": "tcp", "path": plugin.Path, "env": plugin.Env}}})
		first := join(consumer)
		pattern.PoisonAll(first.Arena())
		require.NoError(t, first.Pull(t.Context(), api.Pull{ID: "r", Tickets: []api.Ticket{producer.offer("r")}, Blocks: targetBlocks}))
		testkit.Eventually(t, "the first bytes", func() bool { return !first.untouched() })
		require.NoError(t, first.Client.Close())

		second := follow(consumer)
		pattern.PoisonAll(second.Arena())
		second.skipEvents()
		plugin.Set(faulty.None)
		testkit.Eventually(t, "the plugin's restart", func() bool { return second.status().Transports[0].Restarts == 1 })
		assert.True(t, second.untouched(), "the dead engine's pull wrote to the new engine's blocks")
		assert.Equal(t, "abandoned", producer.event().Code)
		move(producer, second, "r")
	})
}

func TestOthersCannotDisturbAnAttachedEngine(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, only("shm")), start(t, only("shm"))
	engine := producer.attach("the first engine")
	ticket := engine.offer("r")

	err := producer.another().Attach(t.Context(), "second")
	assert.Equal(t, api.Conflict, api.Code(err))
	assert.ErrorContains(t, err, "the first engine is attached")
	assert.Equal(t, "the first engine", producer.status().Engine)
	live, err := producer.Requests(t.Context())
	require.NoError(t, err)
	require.Len(t, live, 1)
	assert.Equal(t, []string{"r", "offer"}, []string{live[0].ID, live[0].Op})

	// A caller that has not attached has ids and events of its own.
	require.True(t, consumer.pull("r", ticket).OK())
	move(producer, consumer, "r")
	assert.Equal(t, api.Event{Seq: 1, ID: "r", Op: "offer", Status: "ok"}, engine.event())

	// It can still cancel the engine's request, which an operator may need to.
	engine.offer("stuck")
	require.NoError(t, producer.Cancel(t.Context(), "stuck"))
	assert.Equal(t, "cancelled", engine.event().Code)
}

// A call can still be in a socket's buffer when its engine dies.
func TestADeadEnginesCallIsRefused(t *testing.T) {
	t.Parallel()
	n := start(t, only("shm"))
	post := func(path, token, body string) (*http.Transport, *http.Response) {
		transport := &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", n.Socket)
		}}
		t.Cleanup(transport.CloseIdleConnections)
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://kvhaul"+path, strings.NewReader(body))
		require.NoError(t, err)
		request.Header = http.Header{api.IncarnationHeader: {n.Incarnation()}, api.EngineHeader: {token}}
		response, err := transport.RoundTrip(request)
		require.NoError(t, err)
		return transport, response
	}
	lifeline, response := post("/v1/attach", "", "")
	var attached api.Attached
	require.NoError(t, json.NewDecoder(response.Body).Decode(&attached))
	require.NoError(t, response.Body.Close())
	offer := func() int {
		_, response := post("/v1/offers", attached.Engine, `{"id": "r", "blocks": [1], "tokens": 1}`)
		defer response.Body.Close()
		return response.StatusCode
	}
	require.Equal(t, http.StatusCreated, offer())

	testkit.Eventually(t, "the engine's end", func() bool {
		lifeline.CloseIdleConnections()
		return n.status().Engine == ""
	})
	assert.Equal(t, http.StatusConflict, offer())
	n.attach("second")
	assert.Equal(t, http.StatusConflict, offer())
	assert.Zero(t, n.status().Live)
}

func TestTheCallOfADeadEngineThatNeverAttachedIsRefusedToo(t *testing.T) {
	t.Parallel()
	n := start(t, only("shm"))
	n.signal(syscall.SIGSTOP)
	testkit.Eventually(t, "the sidecar to stop", func() bool { return procfs.StatOf(n.Process.Pid).State == 'T' })
	c, err := net.Dial("unix", n.Socket)
	require.NoError(t, err)
	const body = `{"id": "dead", "blocks": [1], "tokens": 1}`
	_, err = fmt.Fprintf(c, "POST /v1/offers HTTP/1.1\r\nHost: kvhaul\r\n%s: %s\r\nContent-Length: %d\r\n\r\n%s", api.IncarnationHeader, n.Incarnation(), len(body), body)
	require.NoError(t, errors.Join(err, c.Close()))
	n.signal(syscall.SIGCONT)

	next := n.another()
	move(next, start(t, only("shm")), "r") // its event is the first
	assert.Zero(t, next.status().Live)
}

func TestAnEarlyTicketWaitsEvenIfItsKeyWasUsedBefore(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, only("shm")), start(t, only("shm"))
	early := []api.Ticket{{Address: producer.Address, Key: strings.Repeat("ab", 16)}}
	for round := range 3 {
		id := fmt.Sprint("r", round)
		require.NoError(t, consumer.Pull(t.Context(), api.Pull{ID: id, Tickets: early, Blocks: []int{30}}))
		move(producer, consumer, "behind the claim") // which has therefore arrived
		_, err := producer.Offer(t.Context(), api.Offer{ID: id, Blocks: []int{1}, Tokens: 16, Key: early[0].Key})
		require.NoError(t, err)
		assert.True(t, consumer.event().OK())
		assert.True(t, producer.event().OK())
	}
}
