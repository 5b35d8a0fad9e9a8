package sidecar

import (
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
)

func freePort(t *testing.T, ip string) string {
	l, err := net.Listen("tcp", ip+":0")
	require.NoError(t, err)
	defer l.Close()
	return portOf(l.Addr().String())
}

func tcpAt(listen string, options object) object {
	return object{"listen": listen, "transports": []object{{"name": "tcp", "options": options}}}
}

func TestPullsOutliveARestartOnEitherSide(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]object{
		"shm": only("shm"), "tcp": only("tcp"),
		"tcp on a fixed port": tcpAt("127.0.0.11:0", object{"port": freePort(t, "127.0.0.11")}),
	} {
		t.Run(name, func(t *testing.T) {
			transport := name[:3]
			p := newPausedPair(t, transport, start(t, settings))
			old := append(p.producer.pids(), p.consumer.pids()...)
			for _, n := range []*node{p.producer, p.consumer} {
				code, _, stderr := n.run("restart", strings.ToUpper(transport))
				require.Zero(t, code, stderr)
				assert.NotContains(t, old, n.pids()[0])
			}
			p.finish()
			move(p.producer, p.consumer, "next")
			for _, pid := range old {
				awaitEnd(t, pid)
			}
			_, metrics := p.consumer.get("/metrics")
			assert.Contains(t, metrics, fmt.Sprintf("kvhaul_plugin_crashes_total{transport=%q} 0\n", transport))
			assertQuiet(p.producer, p.consumer)
		})
	}
}

func TestAConsumerOutlivesARestartOnAFixedPort(t *testing.T) {
	t.Parallel()
	plugin := faulty.New(t, "tcp", faulty.Pause)
	p := &pausedPair{plugin: plugin, producer: start(t, tcpAt("127.0.0.12:0", object{"port": freePort(t, "127.0.0.12")}))}
	p.consumer = start(t, object{"transports": []object{{"name": "tcp", "path": plugin.Path, "env": plugin.Env}}})
	p.begin()
	require.NoError(t, p.producer.RestartTransport(t.Context(), "tcp"))
	p.producer.reload(object{"name": "renamed"})
	p.finish()
	_, metrics := p.producer.get("/metrics")
	assert.Contains(t, metrics, "kvhaul_served_bytes_total 61440\n")
}

func TestAPluginThatDiesAfterItsReplacementFailsNothing(t *testing.T) {
	t.Parallel()
	p := newPausedPair(t, "shm", start(t, nil))
	old := p.consumer.pids()[0]
	p.consumer.reload(only("tcp"))
	_ = syscall.Kill(old, syscall.SIGKILL) // its silence may have ended it already
	assert.Equal(t, "tcp", p.finish().Transport)
}

func TestAChangedProgramIsReportedBeforeTheOldProcessGoes(t *testing.T) {
	t.Parallel()
	plugin := wrappedPlugin(t, "true")
	path := plugin["path"].(string)
	script, err := os.ReadFile(path)
	require.NoError(t, err)
	plugin["sha256"] = fmt.Sprintf("%x", sha256.Sum256(script))
	n := start(t, object{"transports": []object{plugin}})
	pids := n.pids()

	require.NoError(t, os.Rename(wrappedPlugin(t, ": upgraded")["path"].(string), path))
	code, _, stderr := n.run("restart", "tcp")
	assert.Equal(t, 2, code)
	assert.Contains(t, stderr, "has the sha256")
	_, err = n.Reload(t.Context())
	assert.ErrorContains(t, err, "has the sha256", "a crash would find the same")
	assert.Equal(t, pids, n.pids())
	move(n, start(t, nil), "r")

	script, err = os.ReadFile(path)
	require.NoError(t, err)
	plugin["sha256"] = fmt.Sprintf("%X", sha256.Sum256(script))
	n.reload(nil)
	assert.NotEqual(t, pids, n.pids())
}

func TestAFixedPortGoesBackToTheOldConfigIfTheNewCannotStart(t *testing.T) {
	t.Parallel()
	options := object{"port": freePort(t, "127.0.0.13")}
	p := newPausedPair(t, "tcp", start(t, tcpAt("127.0.0.13:0", options)))
	// This one fails for the port while the old process runs, and then for its second interface.
	p.producer.edit(tcpAt("127.0.0.13:0", object{"port": options["port"], "interfaces": []string{"127.0.0.13", "nope0"}}))
	_, err := p.producer.Reload(t.Context())
	assert.ErrorContains(t, err, "nope0")
	p.finish()
	move(p.producer, p.consumer, "next")
}

func TestAFailedReturnToTheOldConfigIsReported(t *testing.T) {
	t.Parallel()
	plugin, options := wrappedPlugin(t, "true"), object{"port": freePort(t, "127.0.0.15")}
	plugin["options"] = options
	n := start(t, object{"listen": "127.0.0.15:0", "transports": []object{plugin}})
	require.NoError(t, os.Remove(plugin["path"].(string)))
	n.edit(tcpAt("127.0.0.15:0", object{"port": options["port"], "interfaces": []string{"127.0.0.15", "nope0"}}))
	_, err := n.Reload(t.Context())
	assert.ErrorContains(t, err, "tcp is now down")
}

func TestAPortCanBeTakenBackFromARetiringPlugin(t *testing.T) {
	t.Parallel()
	p := newPausedPair(t, "tcp", start(t, tcpAt("127.0.0.16:0", object{"port": freePort(t, "127.0.0.16")})))
	p.producer.reload(tcpAt("127.0.0.16:0", object{"port": freePort(t, "127.0.0.16")}))
	p.producer.reload(nil)
	p.finish()
}
