package sidecar

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// edit writes the node's first config, with changes.
func (n *node) edit(changes object) {
	config := maps.Clone(n.config)
	maps.Copy(config, changes)
	require.NoError(n.t, n.files.WriteConfig(config))
}

func (n *node) reload(changes object) {
	n.t.Helper()
	n.edit(changes)
	_, err := n.Reload(n.t.Context())
	require.NoError(n.t, err)
}

func (n *node) pids() (pids []int) {
	for _, t := range n.status().Transports {
		pids = append(pids, t.PID)
	}
	return pids
}

func (n *node) requests() []api.Request {
	live, err := n.Requests(n.t.Context())
	require.NoError(n.t, err)
	return live
}

// assertQuiet ends the nodes, and checks that none has warned of anything but small pages.
func assertQuiet(nodes ...*node) {
	for _, n := range nodes {
		require.NoError(n.t, n.stdin.Close())
		assert.Zero(n.t, n.exitCode())
		for _, line := range n.logged() {
			if level := line["@level"]; level == "warn" || level == "error" {
				assert.Contains(n.t, line["@message"], "small pages", "%v", line)
			}
		}
	}
}

func awaitEnd(t *testing.T, pid int) {
	testkit.Eventually(t, "the former plugin to end", func() bool { return !procfs.Runs(pid) })
}

// A pausedPair has a consumer whose plugin waits in mid-read.
type pausedPair struct {
	producer, consumer *node
	plugin             *faulty.Plugin
}

func newPausedPair(t *testing.T, transport string, producer *node) *pausedPair {
	p := &pausedPair{producer: producer, plugin: faulty.New(t, transport, faulty.Pause)}
	p.consumer = start(t, object{"transports": []object{{"name": transport, "path": p.plugin.Path, "env": p.plugin.Env}}})
	p.begin()
	return p
}

func (p *pausedPair) begin() {
	t := p.consumer.t
	pattern.PoisonAll(p.consumer.Arena())
	require.NoError(t, p.consumer.Pull(t.Context(), api.Pull{ID: "caught", Tickets: []api.Ticket{p.producer.offer("caught")}, Blocks: targetBlocks}))
	testkit.Eventually(t, "the first bytes", func() bool { return !p.consumer.untouched() })
}

// finish lets the pull go on, and returns its event, which must be ok.
func (p *pausedPair) finish() api.Event {
	t := p.consumer.t
	t.Helper()
	p.plugin.Set(faulty.None)
	event := p.consumer.event()
	require.True(t, event.OK(), "%+v", event)
	require.NoError(t, layout(t).Verify(p.consumer.Arena(), pattern.Request{Seed: seed("caught"), Blocks: targetBlocks, Tokens: tokens}))
	require.True(t, p.producer.event().OK())
	return event
}

func TestAReloadSwitchesTheTransportUnderAPull(t *testing.T) {
	t.Parallel()
	p := newPausedPair(t, "shm", start(t, nil))
	before := p.consumer.status()
	p.consumer.edit(only("tcp"))
	p.consumer.signal(syscall.SIGHUP)
	p.consumer.awaitLog("the config has been reloaded")
	assert.Equal(t, before.Incarnation, p.consumer.status().Incarnation)

	p.finish()
	assert.Equal(t, "tcp", move(p.producer, p.consumer, "next"))
	awaitEnd(t, before.Transports[0].PID)

	p.consumer.reload(object{"transports": []string{"shm", "tcp"}})
	assert.Equal(t, "shm", move(p.producer, p.consumer, "back"))
	pids := p.consumer.pids()
	p.consumer.reload(object{"transports": []string{"tcp", "shm"}})
	assert.Equal(t, "tcp", move(p.producer, p.consumer, "in another order"))
	assert.Equal(t, []int{pids[1], pids[0]}, p.consumer.pids())
	assertQuiet(p.producer, p.consumer)
}

func TestAReloadChangesTimeoutsAndTheLogLevel(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, object{"log": object{"format": "json", "level": "error"}}), start(t, nil)
	ticket := producer.offer("before")
	require.NoError(t, consumer.Hold(t.Context(), api.Hold{ID: "before", Tickets: []api.Ticket{ticket}}))
	testkit.Eventually(t, "the claim", func() bool { return consumer.requests()[0].Phase == "held" })

	producer.reload(object{"name": "renamed", "checksum": true, "log": object{"format": "json", "level": "debug"}, "timeouts": object{"lease": "2s", "stall": "1m"}})
	producer.offer("unclaimed")
	expired := producer.event()
	assert.Equal(t, []string{"unclaimed", "lease_expired"}, []string{expired.ID, expired.Code})
	assert.Equal(t, "renamed", consumer.status().Peers[0].Name)
	producer.fill("before")
	assert.True(t, consumer.pull("before", ticket).OK(), "the consumer renews at the new pace")

	producer.offer("cancelled")
	require.NoError(t, producer.Cancel(t.Context(), "cancelled"))
	producer.awaitLog("offer failed: cancelled")
}

func TestARefusedReloadChangesNothing(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	producer, n := start(t, nil), start(t, nil)
	pids, cache := n.pids(), maps.Clone(n.config["cache"].(object))
	cache["blocks"] = 65
	tcp := func(settings object) object {
		settings["name"] = "tcp"
		return object{"name": "changed", "transports": []object{settings, {"name": "shm", "env": object{"A": "b"}}}}
	}
	for cause, changes := range map[string]object{
		"kvhaul-plugin-nope was not found": {"transports": []string{"tcp", "nope"}},
		"has the sha256":                   tcp(object{"sha256": strings.Repeat("0", 64)}),
		`unknown option "nope"`:            tcp(object{"options": object{"nope": 1}}),
		"address already in use":           tcp(object{"options": object{"port": portOf(taken.Addr().String())}}),
		"correct the transport's path":     tcp(object{"path": "/nowhere", "optional": true}),
		"blocks was 64 and is 65":          {"cache": cache},
		"the host listens on":              {"listen": "127.0.0.1:1"},
		"in tickets":                       {"advertise": "localhost"},
		"metrics is":                       {"metrics": "127.0.0.1:1"},
		"log.format is":                    {"log": object{"format": "text"}},
		"secret_file cannot be read":       {"secret_file": "/nowhere"},
		"needs a secret of this host's":    {"other_secret_files": []string{secretFile(t, secret)}},
		"lisen is not a known key":         {"lisen": 1},
	} {
		n.edit(changes)
		_, err := n.Reload(t.Context())
		assert.Equal(t, api.Invalid, api.Code(err), cause)
		assert.ErrorContains(t, err, cause)
		status := n.status()
		assert.NotEqual(t, "changed", status.Name)
		assert.Contains(t, strings.Join(status.Warnings, " "), cause)
		assert.Equal(t, pids, n.pids(), cause)
		assert.ElementsMatch(t, pids, procfs.Children(n.Process.Pid), cause)
		assert.Equal(t, "shm", move(producer, n, "r"))
	}
	_, metrics := n.get("/metrics")
	assert.Contains(t, metrics, "kvhaul_reload_refused 1\n")

	n.edit(object{"cache": cache})
	code, _, stderr := n.run("reload")
	assert.Equal(t, 2, code)
	assert.Contains(t, stderr, "refused: cache differs")

	cache["blocks"], cache["dtype"] = 64, "HALF"
	n.edit(object{"cache": cache, "listen": n.Address})
	code, stdout, _ := n.run("reload")
	assert.Zero(t, code)
	assert.Regexp(t, fmt.Sprintf(`shm +ready +%d `, pids[0]), stdout)
	assert.Empty(t, n.status().Warnings)
}

func TestAnOverlayFile(t *testing.T) {
	t.Parallel()
	overlay := filepath.Join(t.TempDir(), "overlay.yaml")
	write := func(text string) { require.NoError(t, os.WriteFile(overlay, []byte(text), 0o600)) }
	write("name: overlaid\nallowed_networks: []")
	n := start(t, object{"allowed_networks": []string{"127.0.0.0/8"}, "overlay_file": overlay, "port_offset": 3, "listen": "127.0.0.14:0"})
	assert.Equal(t, "overlaid", n.status().Name)

	var port int
	require.NoError(t, json.Unmarshal([]byte(freePort(t, "127.0.0.14")), &port))
	write(fmt.Sprintf("transports: [{name: tcp, options: {port: %d}}]", port-3))
	n.reload(nil)
	assert.Contains(t, n.pluginDetail(), fmt.Sprint("127.0.0.14:", port))

	write("name: x\nlisten: 127.0.0.14:0")
	_, err := n.Reload(t.Context())
	assert.ErrorContains(t, err, "overlay.yaml:2: listen cannot be in an overlay_file")
}

func TestAReloadKeepsTheOnlyTransportThatWorks(t *testing.T) {
	t.Parallel()
	broken := object{"name": "tcp", "path": "/nowhere", "optional": true}
	n := start(t, object{"transports": []any{broken, "shm"}})
	n.edit(object{"transports": []any{broken}})
	_, err := n.Reload(t.Context())
	assert.ErrorContains(t, err, "without shm no transport would work")
	assert.Equal(t, "shm", move(start(t, nil), n, "r"))
}
