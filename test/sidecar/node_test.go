package sidecar

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// waitLimit bounds every wait, with room for a machine that is busy with other work.
const waitLimit = time.Minute

func program(t testing.TB) string {
	testbin.Build(t, "cmd/kvhaul-plugin-shm")
	testbin.Build(t, "cmd/kvhaul-plugin-tcp")
	return testbin.Build(t, "cmd/kvhaul")
}

type object = map[string]any

var smallCache = pattern.Cache{DType: "float16", Layers: 3, KVHeads: 4, HeadSize: 32, Blocks: 64}

// A node is a config file, and the sidecar that runs it once started.
type node struct {
	t      testing.TB
	files  rig.Files
	config object
	// wrapper is a command that the program runs under, and env is added to its environment.
	wrapper, env []string
	program      string // if it is not the one that was built

	*rig.Host
	cmd   *exec.Cmd
	stdin io.Closer
	seq   uint64 // of the last event that was acknowledged
}

// configure writes a config. Its settings replace the defaults here, and those under cache one by one.
// They are not a host.Config, so that a test can write what a sidecar must refuse.
func configure(t testing.TB, settings object) *node {
	files, err := rig.NewFiles(hosttest.Dir(t), "config")
	require.NoError(t, err)

	c := smallCache
	cache := object{"model": "tiny", "dtype": c.DType, "layers": c.Layers, "kv_heads": c.KVHeads, "head_size": c.HeadSize, "blocks": c.Blocks}
	changes, _ := settings["cache"].(object)
	if changes["groups"] != nil {
		cache = object{"model": "tiny"}
	}
	maps.Copy(cache, changes)
	config := object{
		"listen": "127.0.0.1:0", "metrics": "127.0.0.1:0", "socket": files.Socket,
		"log":      object{"format": "json", "level": "debug"},
		"timeouts": object{"start": "1m", "stall": "1m", "pull": "1m", "lease": "5m"},
	}
	maps.Copy(config, settings)
	config["cache"] = cache
	require.NoError(t, files.WriteConfig(config))
	return &node{t: t, files: files, config: config}
}

func start(t testing.TB, settings object) *node { return configure(t, settings).start() }

func only(transport string) object { return object{"transports": []object{{"name": transport}}} }

func (n *node) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := n.files.Command(ctx, slices.Concat(n.wrapper, []string{cmp.Or(n.program, program(n.t))}, args)...)
	cmd.Dir, cmd.Env = n.files.Dir, slices.Concat(cmd.Env, []string{"KVHAUL_SECRET="}, n.env)
	return cmd
}

// run runs a command on the node's config to its end.
func (n *node) run(args ...string) (code int, stdout, stderr string) {
	program(n.t)
	ctx, cancel := context.WithTimeout(n.t.Context(), waitLimit)
	defer cancel()
	var out, errs strings.Builder
	cmd := n.command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &out, &errs
	require.NoError(n.t, cmd.Start())
	_ = cmd.Wait() // the exit code tells
	return cmd.ProcessState.ExitCode(), out.String(), errs.String()
}

// launch starts the sidecar, and does not wait until it is ready.
func (n *node) launch() {
	cmd := n.command(context.Background(), "serve", "--exit-with-stdin")
	stdin, err := cmd.StdinPipe()
	require.NoError(n.t, err)
	n.Host, n.cmd, n.stdin, n.seq = hosttest.Launch(n.t, cmd, n.files), cmd, stdin, 0
}

func (n *node) start() *node {
	n.t.Helper()
	n.launch()
	ctx, cancel := context.WithTimeout(n.t.Context(), waitLimit)
	defer cancel()
	require.NoError(n.t, n.Connect(ctx), "the sidecar did not start")
	return n
}

func (n *node) signal(s syscall.Signal) { require.NoError(n.t, n.Process.Signal(s)) }

// exitCode waits for the sidecar's exit.
func (n *node) exitCode() int {
	n.t.Helper()
	select {
	case <-n.Exited():
	case <-time.After(waitLimit):
		require.FailNow(n.t, "the sidecar did not exit")
	}
	return n.cmd.ProcessState.ExitCode()
}

// leftovers returns the files in the node's folder and its TMPDIR that the test did not put there.
func (n *node) leftovers() []string {
	n.t.Helper()
	temp := rig.TempDir(n.files.Dir)
	require.FileExists(n.t, n.files.Config)
	beside, _ := filepath.Glob(n.files.Dir + "/*") // the patterns are valid
	inTemp, _ := filepath.Glob(temp + "/*")
	return slices.DeleteFunc(append(beside, inTemp...), func(path string) bool {
		return path == n.files.Config || path == n.files.Log || path == temp
	})
}

func (n *node) status() api.Status {
	n.t.Helper()
	status, err := n.Status(n.t.Context())
	require.NoError(n.t, err)
	return status
}

// event takes and acknowledges the next event.
func (n *node) event() api.Event {
	n.t.Helper()
	events, err := n.Events(n.t.Context(), n.seq, waitLimit)
	require.NoError(n.t, err)
	require.NotEmpty(n.t, events)
	n.seq++
	require.Equal(n.t, n.seq, events[0].Seq)
	_, err = n.Events(n.t.Context(), n.seq, 0)
	require.NoError(n.t, err)
	return events[0]
}

// logged returns the whole lines of a JSON log so far, each of which must be an object.
func (n *node) logged() (lines []object) {
	n.t.Helper()
	for line := range strings.Lines(n.Log()) {
		if strings.HasSuffix(line, "\n") {
			var fields object
			require.NoError(n.t, json.Unmarshal([]byte(line), &fields), line)
			lines = append(lines, fields)
		}
	}
	return lines
}

func (n *node) metricsAddress() (address string) {
	n.t.Helper()
	testkit.Eventually(n.t, "the line that names the metrics port", func() bool {
		for _, line := range n.logged() {
			if line["@message"] == "sidecar ready" {
				address = line["metrics"].(string)
			}
		}
		return address != ""
	})
	return address
}

func (n *node) get(path string) (status int, body string) {
	n.t.Helper()
	status, body, err := get(n.metricsAddress(), path)
	require.NoError(n.t, err)
	return status, body
}

func get(address, path string) (status int, body string, err error) {
	probe := http.Client{Timeout: waitLimit, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := probe.Get("http://" + address + path)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

func layout(t testing.TB) *pattern.Layout {
	l, err := pattern.New(smallCache)
	require.NoError(t, err)
	return l
}

// The request that tests move ends in the middle of a block.
const tokens = 40

var sourceBlocks, targetBlocks = []int{7, 3, 11}, []int{20, 9, 4}

func seed(id string) (sum uint64) {
	for _, b := range []byte(id) {
		sum = sum*131 + uint64(b)
	}
	return sum
}

// fill writes a request's contents. All offers use the same blocks.
func (n *node) fill(id string) {
	layout(n.t).Fill(n.Arena(), pattern.Request{Seed: seed(id), Blocks: sourceBlocks, Tokens: tokens})
}

// engine returns one that has only those blocks. Tests here take events by themselves.
func (n *node) engine(blocks []int) *hosttest.Engine {
	return hosttest.NewEngine(n.t, "the sidecar", hosttest.Over(n.t, n.Host), layout(n.t), 16, blocks)
}

func prompt(id string) hosttest.Prompt {
	return hosttest.Prompt{ID: id, Seed: seed(id), Tokens: tokens}
}

func (n *node) offer(id string) api.Ticket {
	n.t.Helper()
	return n.engine(sourceBlocks).OfferOf(prompt(id)).Tickets[0]
}

// pull returns the pull's event. If that is ok, the offered bytes and no others have been written.
func (n *node) pull(id string, ticket api.Ticket) api.Event {
	n.t.Helper()
	pattern.PoisonAll(n.Arena())
	engine := n.engine(targetBlocks)
	engine.Reserve(prompt(id))
	require.NoError(n.t, n.Pull(n.t.Context(), api.Pull{ID: id, Tickets: []api.Ticket{ticket}, Blocks: targetBlocks}))
	event := n.event()
	require.Equal(n.t, id, event.ID)
	if event.OK() {
		engine.End(hosttest.HostEvent(event))
		require.True(n.t, n.untouched(), "a byte outside the request was written")
	}
	return event
}

func (n *node) untouched() bool { return pattern.FirstUnpoisoned(n.Arena()) == -1 }

// move takes a request from one node to the other, and returns the transport that carried it.
func move(producer, consumer *node, id string) string {
	t := producer.t
	t.Helper()
	pulled := consumer.pull(id, producer.offer(id))
	require.True(t, pulled.OK(), "%+v", pulled)
	offered := producer.event()
	require.Equal(t, api.Event{Seq: offered.Seq, ID: id, Op: "offer", Status: "ok"}, offered)
	return pulled.Transport
}
