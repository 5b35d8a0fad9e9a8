package sidecar

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func draining(timeout string) object {
	return object{"timeouts": object{"drain": timeout, "lease": "5m", "stall": "1m", "start": "1m"}}
}

func (n *node) terminate() {
	n.signal(syscall.SIGTERM)
	testkit.Eventually(n.t, "the drain", func() bool { return n.status().Draining })
}

// poll sends a request for events before it returns, and answer reads the reply. So even a slow test
// gets the events of a sidecar that is about to exit.
func (n *node) poll() (answer func() string) {
	conn, err := net.Dial("unix", n.files.Socket)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { conn.Close() })
	_, err = fmt.Fprintf(conn, "GET /v1/events?wait_ms=%d HTTP/1.1\r\nHost: k\r\nKvhaul-Incarnation: %s\r\n\r\n", waitLimit.Milliseconds(), n.Incarnation())
	require.NoError(n.t, err)
	return func() string {
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		require.NoError(n.t, err)
		body, err := io.ReadAll(response.Body)
		require.NoError(n.t, err)
		return string(body)
	}
}

func (n *node) assertCleanExit(plugins api.Status) {
	n.t.Helper()
	assert.Equal(n.t, 0, n.exitCode())
	assert.Empty(n.t, n.leftovers())
	for _, plugin := range plugins.Transports {
		assert.ErrorIs(n.t, syscall.Kill(plugin.PID, 0), syscall.ESRCH, plugin.Name)
	}
}

func TestDrainServesLiveRequests(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, draining("10m")), start(t, nil)
	plugins, ticket := producer.status(), producer.offer("live")
	producer.terminate()
	producer.signal(syscall.SIGTERM) // some supervisors send two

	_, err := producer.Offer(t.Context(), api.Offer{ID: "new", Blocks: sourceBlocks, Tokens: tokens})
	assert.Equal(t, api.Shutdown, api.Code(err))
	status, body := producer.get("/readyz")
	assert.Equal(t, []any{http.StatusServiceUnavailable, "draining\n"}, []any{status, body})
	status, _ = producer.get("/healthz")
	assert.Equal(t, http.StatusOK, status)

	polled := producer.poll()
	assert.True(t, consumer.pull("live", ticket).OK())
	assert.JSONEq(t, `{"events": [{"seq": 1, "id": "live", "op": "offer", "status": "ok"}]}`, polled())
	producer.assertCleanExit(plugins) // though the event was never acknowledged
}

func TestDrainServesAConsumerThatStartsAfterIt(t *testing.T) {
	t.Parallel()
	producer := start(t, draining("10m"))
	plugins := producer.status()
	tickets := map[string]api.Ticket{"shm": producer.offer("r")}
	second, err := producer.Offer(t.Context(), api.Offer{ID: "same blocks", Blocks: sourceBlocks, Tokens: tokens})
	require.NoError(t, err)
	tickets["tcp"] = second
	producer.terminate()
	for transport, ticket := range tickets {
		pulled := start(t, only(transport)).pull("r", ticket)
		assert.True(t, pulled.OK(), "%+v", pulled)
	}
	producer.assertCleanExit(plugins)
}

func TestAnUnreadOfferLastsForTheWholeDrain(t *testing.T) {
	t.Parallel()
	producer := start(t, draining("1s"))
	plugins, ticket, polled := producer.status(), producer.offer("unread"), producer.poll()
	began := time.Now()
	producer.signal(syscall.SIGTERM)
	assert.Contains(t, polled(), `"code":"shutdown"`)
	assert.GreaterOrEqual(t, time.Since(began), time.Second)
	producer.assertCleanExit(plugins)
	assert.Equal(t, "peer_lost", start(t, nil).pull("unread", ticket).Code)
}

func TestDrainEndsTheRest(t *testing.T) {
	t.Parallel()
	n := start(t, draining("0s"))
	plugins := n.status()
	n.offer("unread")
	polled := n.poll()
	n.signal(syscall.SIGTERM)
	assert.Contains(t, polled(), `"code":"shutdown"`)
	n.assertCleanExit(plugins)
}

func TestInterruptCutsADrainShort(t *testing.T) {
	t.Parallel()
	n := start(t, draining("10m"))
	plugins := n.status()
	n.offer("unread")
	n.terminate()
	n.signal(syscall.SIGINT)
	n.assertCleanExit(plugins)
}

func TestExitWithStdin(t *testing.T) {
	t.Parallel()
	n := start(t, draining("10m"))
	plugins := n.status()
	n.offer("unread")
	require.NoError(t, n.stdin.Close())
	n.assertCleanExit(plugins)
}
