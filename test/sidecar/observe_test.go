package sidecar

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func (n *node) series() []string {
	_, metrics := n.get("/metrics")
	return regexp.MustCompile(`(?m)^kvhaul_\S+`).FindAllString(metrics, -1)
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, nil), start(t, nil)
	move(producer, consumer, "r")
	consumer.killPlugin()
	consumer.offer("cancelled")
	require.NoError(t, consumer.Cancel(t.Context(), "cancelled"))
	consumer.event()
	consumer.offer("live")
	const ofPlugins = "kvhaul_plugin_counter_total" // tcp's comes with its first answer to a ping
	require.Eventually(t, func() bool {
		return strings.Contains(strings.Join(consumer.series(), " "), ofPlugins)
	}, time.Minute, 10*time.Millisecond)

	_, metrics := consumer.get("/metrics")
	for _, line := range []string{
		`kvhaul_requests_total{code="",op="pull",status="ok"} 1`,
		`kvhaul_requests_total{code="cancelled",op="offer",status="failed"} 1`,
		`kvhaul_pulled_bytes_total{transport="shm"} 61440`,
		`kvhaul_transfer_seconds_count{transport="shm"} 1`,
		`kvhaul_queue_seconds_count 1`,
		`kvhaul_plugin_restarts_total{transport="shm"} 1`,
		`kvhaul_plugin_crashes_total{transport="shm"} 1`,
		`kvhaul_live_requests{op="offer"} 1`,
	} {
		assert.Contains(t, metrics, line+"\n")
	}
	problems, err := promlint.New(strings.NewReader(metrics)).Lint()
	require.NoError(t, err)
	assert.Equal(t, []promlint.Problem{{Metric: ofPlugins, Text: "metric name should not include type 'counter'"}}, problems,
		"dashboards have this name")

	manual, err := os.ReadFile("../../docs/metrics.md")
	require.NoError(t, err)
	names := func(pattern, text string) (found []string) {
		for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
			found = append(found, m[1])
		}
		return found
	}
	assert.ElementsMatch(t, names(`# TYPE (kvhaul_\w+)`, metrics), names("(?m)^\\| `(kvhaul_\\w+)`", string(manual)))

	before := consumer.series()
	for i := range 3 {
		move(start(t, only("shm")), consumer, fmt.Sprint("r", i))
	}
	assert.Equal(t, before, consumer.series(), "more requests and peers make no more series")
}

func TestAnExpiredLeaseIsCounted(t *testing.T) {
	t.Parallel()
	n := start(t, object{"timeouts": object{"lease": "10ms", "start": "1m", "stall": "1m"}})
	n.offer("r")
	assert.Equal(t, "lease_expired", n.event().Code)
	_, metrics := n.get("/metrics")
	assert.Contains(t, metrics, "kvhaul_leases_expired_total 1\n")
}

func TestAFenceIsCounted(t *testing.T) {
	t.Parallel()
	plugin := faulty.New(t, "shm", faulty.NotStopped)
	consumer := start(t, object{"transports": []object{{"name": "shm", "path": plugin.Path, "env": plugin.Env}}})
	assert.False(t, consumer.pull("r", start(t, only("shm")).offer("r")).OK())
	_, metrics := consumer.get("/metrics")
	assert.Contains(t, metrics, "kvhaul_fences_total{transport=\"shm\"} 1\n")
}

func TestAFallBackShowsEverywhereAndWarnsOnce(t *testing.T) {
	t.Parallel()
	plugin := faulty.New(t, "tcp", faulty.Unreachable)
	producer := start(t, nil)
	consumer := start(t, object{"transports": []object{{"name": "tcp", "path": plugin.Path, "env": plugin.Env}, {"name": "shm"}}})
	for i := range 5 {
		assert.Equal(t, "shm", move(producer, consumer, fmt.Sprint("r", i)))
	}

	address, peers := producer.status().Address, consumer.status().Peers
	require.Len(t, peers, 1)
	assert.Equal(t, []string{address, "shm"}, []string{peers[0].Address, peers[0].Transport})
	assert.Regexp(t, "tcp.*"+faulty.ErrorText, peers[0].Detail)
	_, metrics := consumer.get("/metrics")
	assert.Contains(t, metrics, "kvhaul_fallbacks_total{transport=\"shm\"} 1\n")
	assert.Contains(t, metrics, "kvhaul_bypassed_reads_total{transport=\"tcp\"} 5\n")

	require.NoError(t, consumer.stdin.Close())
	consumer.exitCode() // only now is the log whole
	var warnings []string
	for _, line := range consumer.logged() {
		if text := fmt.Sprint(line); line["@level"] == "warn" && strings.Contains(text, address) {
			warnings = append(warnings, text)
		}
	}
	require.Len(t, warnings, 1)
	assert.Contains(t, warnings[0], faulty.ErrorText)
}

func TestAPeerOutOfShmsReachIsNoFallback(t *testing.T) {
	t.Parallel()
	plugin := faulty.New(t, "shm", faulty.Unreachable)
	consumer := start(t, object{"transports": []object{{"name": "shm", "path": plugin.Path, "env": plugin.Env}, {"name": "tcp"}}})
	assert.Equal(t, "tcp", move(start(t, nil), consumer, "remote"))
	assert.Equal(t, "tcp", move(start(t, only("tcp")), consumer, "without shm"))
	_, metrics := consumer.get("/metrics")
	assert.NotRegexp(t, `(fallbacks|bypassed_reads)_total\S+ [1-9]`, metrics)
	assertQuiet(consumer)
}

// wrappedPlugin returns a tcp plugin that first runs a line of shell.
func wrappedPlugin(t *testing.T, line string) object {
	return object{"name": "tcp", "path": testbin.Wrap(t, "cmd/kvhaul-plugin-tcp", line)}
}

func TestProbes(t *testing.T) {
	t.Parallel()
	free, err := net.Listen("tcp", "127.0.0.3:0") // no other test takes ports there
	require.NoError(t, err)
	address, gate := free.Addr().String(), filepath.Join(t.TempDir(), "gate")
	plugin := wrappedPlugin(t, fmt.Sprintf("until [ -e '%s' ]; do sleep 0.05; done; [ ! -s '%[1]s' ] || exit 1", gate))
	n := configure(t, object{"metrics": address, "transports": []object{plugin}})
	free.Close()
	n.launch()
	awaitReadiness := func(want int, says string) {
		t.Helper()
		testkit.Eventually(t, "/readyz to say "+says, func() bool {
			status, body, _ := get(address, "/readyz")
			return status == want && body == says+"\n"
		})
		status, _, _ := get(address, "/healthz")
		assert.Equal(t, http.StatusOK, status)
	}

	awaitReadiness(http.StatusServiceUnavailable, "starting")
	assert.NoFileExists(t, n.files.Socket)
	code, _, stderr := n.run("serve")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "in use by another sidecar")

	require.NoError(t, os.WriteFile(gate, nil, 0o600))
	awaitReadiness(http.StatusOK, "ok")

	var status api.Status
	_, out, _ := n.run("status", "--json")
	require.NoError(t, json.Unmarshal([]byte(out), &status))
	require.NoError(t, os.WriteFile(gate, []byte("broken"), 0o600))
	require.Positive(t, status.Transports[0].PID)
	require.NoError(t, syscall.Kill(status.Transports[0].PID, syscall.SIGKILL))
	awaitReadiness(http.StatusServiceUnavailable, "no transport is ready")
}

func TestOthersWordsStayText(t *testing.T) {
	t.Parallel()
	const nasty = "\x1b[2J\r\nforged line\u202e"
	for _, format := range []string{"text", "json"} {
		t.Run(format, func(t *testing.T) {
			n := start(t, object{
				"log":        object{"format": format, "level": "debug"},
				"transports": []object{wrappedPlugin(t, `printf 'plugin says \033[2J\rforged line\n' >&2`)},
			})
			producer := start(t, object{"name": "peer" + nasty})
			move(producer, n, "ok"+nasty)
			assert.False(t, n.pull("failed"+nasty, api.Ticket{Address: producer.status().Address, Key: strings.Repeat("0", 32), Incarnation: producer.Incarnation()}).OK())
			code, table, _ := n.run("status")
			assert.Equal(t, 0, code)
			assert.Regexp(t, `(?m)^tcp +ready +\d+ +0 `, table)
			assert.Regexp(t, `(?m)^127.0.0.1:\d+ +peer.*forged line.* +tcp `, table)
			require.NoError(t, n.stdin.Close())
			n.exitCode()

			log := n.Log()
			assert.Regexp(t, `kvhaul\.\S*tcp.*plugin says|plugin says.*kvhaul\.\S*tcp`, log, "a plugin's lines are under its name")
			for _, shown := range []string{table, log} {
				assert.NotRegexp(t, "[\x1b\r\u202e]|(?m)^[ |]*forged", shown)
			}
			if format == "json" {
				assert.NotEmpty(t, n.logged())
			}
		})
	}
}
