package sidecar

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (n *node) connect(network, address, sent string) net.Conn {
	conn, err := net.Dial(network, address)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { conn.Close() })
	_, _ = io.WriteString(conn, sent) // it may have been evicted
	return conn
}

// offerHead is the start of an offer whose body has size bytes.
func (n *node) offerHead(size int) string {
	return fmt.Sprintf("POST /v1/offers HTTP/1.1\r\nHost: k\r\nKvhaul-Incarnation: %s\r\nContent-Length: %d\r\n\r\n", n.Incarnation(), size)
}

func statusOf(conn net.Conn) int {
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	return response.StatusCode
}

func TestIdleConnectionsLeaveDescriptorsForTheWork(t *testing.T) {
	t.Parallel()
	const limit = 128
	n, producer := configure(t, only("tcp")).withDescriptors(limit).start(), start(t, only("tcp"))
	metrics := n.metricsAddress()
	// Unlike silent connections, those that have been used once are never closed for their age.
	for range 2 * limit {
		require.Equal(t, http.StatusOK, statusOf(n.connect("tcp", metrics, "GET /healthz HTTP/1.1\r\nHost: k\r\n\r\n")))
		require.Equal(t, http.StatusOK, statusOf(n.connect("unix", n.files.Socket, "GET /v1/status HTTP/1.1\r\nHost: k\r\n\r\n")))
		require.Less(t, len(descriptors(n.Process.Pid)), limit*3/4)
	}
	polled := n.poll()
	for range 2 * limit {
		n.connect("tcp", metrics, "")
		n.connect("unix", n.files.Socket, n.offerHead(99))
	}

	// These connect anew, so they are accepted after the whole crowd.
	status, _ := n.get("/readyz")
	assert.Equal(t, http.StatusOK, status)
	code, _, stderr := n.run("status")
	assert.Equal(t, 0, code, stderr)
	n.offer("awaited")
	require.NoError(t, n.Cancel(t.Context(), "awaited"))
	assert.Contains(t, polled(), "awaited", "the engine's wait for events must outlast the crowd")
	n.event()
	n.replacePlugin()
	move(producer, n, "r")
}

// peakMiB returns the most memory that a process has had resident.
func peakMiB(t *testing.T, pid int) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(t, err)
	kib, err := strconv.Atoi(regexp.MustCompile(`VmHWM:\s+(\d+)`).FindStringSubmatch(string(status))[1])
	require.NoError(t, err)
	t.Logf("the peak is %d MiB", kib>>10)
	return kib >> 10
}

// paddedOffer returns a whole request whose body has size bytes.
func (n *node) paddedOffer(id string, size int) string {
	body := fmt.Sprintf(`{"id": %q, "blocks": [1], "tokens": 1}`, id)
	return n.offerHead(size) + body + strings.Repeat(" ", size-len(body))
}

func TestStalledBodiesDelayNobody(t *testing.T) {
	t.Parallel()
	const size = 1 << 20
	n := start(t, only("tcp"))
	var stalled []net.Conn
	for i := range 8 {
		request := n.paddedOffer(fmt.Sprint("stalled", i), size)
		stalled = append(stalled, n.connect("unix", n.files.Socket, request[:len(request)-1]))
	}
	n.offer("small")
	assert.Equal(t, http.StatusCreated, statusOf(n.connect("unix", n.files.Socket, n.paddedOffer("large", size))))

	// Had those calls waited for the stalled ones to time out, these could not be finished.
	for _, conn := range stalled {
		_, _ = io.WriteString(conn, " ") // the answer tells
		assert.Equal(t, http.StatusCreated, statusOf(conn))
	}
}

func TestLargeBodiesPastTheLimitAreRefused(t *testing.T) {
	t.Parallel()
	const size = 16 << 20
	n := start(t, only("tcp"))
	request := n.paddedOffer("stalled", size)
	var stalled []net.Conn
	for range 30 {
		stalled = append(stalled, n.connect("unix", n.files.Socket, request[:len(request)-1]))
	}
	n.offer("small")
	assert.Less(t, peakMiB(t, n.Process.Pid), 300)
	assert.Equal(t, http.StatusTooManyRequests, statusOf(stalled[3]), "the limit is three such bodies")

	_, _ = io.WriteString(stalled[0], " ") // the answer tells
	assert.Equal(t, http.StatusCreated, statusOf(stalled[0]))
	assert.Equal(t, http.StatusCreated, statusOf(n.connect("unix", n.files.Socket, n.paddedOffer("large", size))))
}

// A list of zeros is the body that takes most memory to decode.
func TestABurstOfTheLargestBodiesIsBounded(t *testing.T) {
	t.Parallel()
	n := start(t, only("tcp"))
	body := `{"id": "r", "groups": {"g": {"tokens": 1, "blocks": [` + strings.Repeat("0,", 8<<20-32) + `0]}}}`
	request := n.offerHead(len(body)) + body
	var callers sync.WaitGroup
	for range 4 {
		conn := n.connect("unix", n.files.Socket, "")
		callers.Go(func() {
			_, _ = io.WriteString(conn, request) // the answer tells
			assert.Contains(t, []int{http.StatusBadRequest, http.StatusTooManyRequests}, statusOf(conn))
		})
	}
	callers.Wait()
	assert.Less(t, peakMiB(t, n.Process.Pid), 400)
}
