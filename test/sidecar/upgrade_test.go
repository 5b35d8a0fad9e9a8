package sidecar

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// An installation says where a machine's Python package, kvhaul and plugins are from.
type installation struct{ client, program, plugins string }

// An engineHost runs an engine, which starts its own sidecar.
type engineHost struct {
	t       *testing.T
	address string
	cmd     *exec.Cmd
	orders  io.WriteCloser
	answers *json.Decoder
}

func (m *engineHost) start(from installation, transport string) {
	config, err := json.Marshal(object{
		"listen": m.address, "transports": []object{{"name": transport, "path": from.plugins}},
		"timeouts": object{"start": "1m", "stall": "1m", "pull": "1m"},
		"cache": object{
			"model": "tiny", "dtype": "uint8", "layers": 1, "kv_heads": 1, "head_size": 64, "blocks": 2,
			"order": []string{"block", "layer", "kv", "token", "head"},
		},
	})
	require.NoError(m.t, err)
	m.cmd = exec.CommandContext(m.t.Context(), "python3", "-B", "testdata/engine.py", string(config), from.program)
	m.cmd.Env, m.cmd.Stderr = append(os.Environ(), "PYTHONPATH="+from.client, "KVHAUL_SECRET="+secret), m.t.Output()
	m.orders, err = m.cmd.StdinPipe()
	require.NoError(m.t, err)
	answers, err := m.cmd.StdoutPipe()
	require.NoError(m.t, err)
	require.NoError(m.t, m.cmd.Start())
	m.answers = json.NewDecoder(answers)
	require.NoError(m.t, m.answers.Decode(&m.address))
}

func (m *engineHost) stop() {
	assert.NoError(m.t, m.orders.Close())
	assert.NoError(m.t, m.cmd.Wait())
}

func (m *engineHost) ask(order object) (answer any) {
	require.NoError(m.t, json.NewEncoder(m.orders).Encode(order))
	require.NoError(m.t, m.answers.Decode(&answer))
	return answer
}

// Two machines are upgraded one part at a time, keeping their configs and addresses. Requests flow both
// ways after each step, so either may be the prefill side.
func TestAFleetIsUpgradedHostByHost(t *testing.T) {
	t.Parallel()
	released := testbin.Released(t)
	if _, err := exec.LookPath("python3"); err != nil {
		t.Skip("this test needs python3")
	}
	client, err := filepath.Abs("../../python")
	require.NoError(t, err)
	old := installation{filepath.Join(released, "python"), filepath.Join(released, "bin", "kvhaul"), filepath.Join(released, "bin")}
	for i, way := range []struct {
		transport string
		steps     func(now installation) []installation
	}{
		{"shm", func(now installation) []installation {
			return []installation{{old.client, now.program, old.plugins}, {old.client, now.program, now.plugins}, now}
		}},
		{"tcp", func(now installation) []installation {
			return []installation{{now.client, old.program, old.plugins}, {now.client, old.program, now.plugins}, now}
		}},
	} {
		t.Run(way.transport, func(t *testing.T) {
			t.Parallel()
			now := installation{client, program(t), filepath.Dir(program(t))}
			fleet := []*engineHost{{t: t}, {t: t}}
			for j, m := range fleet {
				m.address = fmt.Sprintf("127.0.%d.%d:0", 7+i, 1+j) // no other test takes ports there
				m.start(old, way.transport)
				defer m.stop()
			}
			for j, m := range fleet {
				for k, step := range way.steps(now) {
					m.stop()
					m.start(step, way.transport)
					for from, producer := range fleet {
						id := fmt.Sprintf("step %d of machine %d, from %d", k, j, from)
						ticket := producer.ask(object{"id": id, "text": id})
						require.Equal(t, []any{"", way.transport, id}, fleet[1-from].ask(object{"id": id, "ticket": ticket}))
						require.Empty(t, producer.ask(object{"id": id}), id)
					}
				}
			}
		})
	}
}

func TestTheReleasesConfigsLoad(t *testing.T) {
	t.Parallel()
	released := testbin.Released(t)
	paths, err := filepath.Glob(filepath.Join(released, "examples", "configs", "*"))
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, model := range []string{"llama-3.1-8b", "deepseek-v3"} {
		path := filepath.Join(t.TempDir(), model+".yaml")
		out, err := exec.CommandContext(t.Context(), filepath.Join(released, "bin", "kvhaul"), "init", "--model", model, "-o", path).CombinedOutput()
		require.NoError(t, err, "%s", out)
		paths = append(paths, path)
	}
	for _, path := range paths {
		config, err := host.LoadConfig(path)
		require.NoError(t, err)
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Contains(t, string(text), config.Cache.Model)
		assert.Equal(t, strings.Contains(string(text), "mla: true"), config.Cache.MLA, path)
	}
}
