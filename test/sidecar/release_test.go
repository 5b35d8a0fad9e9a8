package sidecar

import (
	"maps"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// startReleased starts the released sidecar, which finds the released plugins beside it.
func startReleased(t *testing.T, settings object) *node {
	n := configure(t, settings)
	n.program = filepath.Join(testbin.Released(t), "bin", "kvhaul")
	return n.start()
}

// kvGroup is smallCache as a group, with changes.
func kvGroup(changes object) object {
	c := smallCache
	group := object{"name": "kv", "dtype": c.DType, "layers": c.Layers, "kv_heads": c.KVHeads, "head_size": c.HeadSize, "blocks": c.Blocks}
	maps.Copy(group, changes)
	return group
}

func TestPlainCachesPairWithTheRelease(t *testing.T) {
	t.Parallel()
	bin := filepath.Join(testbin.Released(t), "bin")
	for _, transport := range []string{"shm", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			ours := []object{{"name": transport}}
			old := startReleased(t, object{"transports": ours})
			for name, settings := range map[string]object{
				"plain":                {"transports": ours},
				"one group, checksums": {"transports": ours, "checksum": true, "cache": object{"groups": []object{kvGroup(nil)}}},
				"a released plugin":    {"transports": []object{{"name": transport, "path": bin}}},
			} {
				present := start(t, settings)
				assert.Equal(t, transport, move(old, present, name))
				assert.Equal(t, transport, move(present, old, name))
			}
		})
	}
}

func TestTheReleaseNeverTakesAnotherCacheForAPlainOne(t *testing.T) {
	t.Parallel()
	old := startReleased(t, only("shm"))
	for name, cache := range map[string]object{
		"two groups":       {"groups": []object{kvGroup(nil), kvGroup(object{"name": "index"})}},
		"a stage":          {"pp_size": 2, "groups": []object{kvGroup(nil)}},
		"some layers":      {"groups": []object{kvGroup(object{"layer_range": []int{1, 3}})}},
		"a group's format": {"groups": []object{kvGroup(object{"format": "packed"})}},
		"only keys":        {"groups": []object{kvGroup(object{"vectors": 1})}},
	} {
		present := start(t, object{"transports": []object{{"name": "shm"}}, "cache": cache})
		for _, way := range []struct {
			from, to *node
			says     string
		}{{old, present, `lacks the feature "groups"`}, {present, old, "needs a newer kvhaul"}} {
			ticket, err := way.from.Offer(t.Context(), api.Offer{ID: name, Blocks: sourceBlocks, Tokens: tokens})
			require.NoError(t, err)
			e := way.to.pull(name, ticket)
			assert.Equal(t, "incompatible", e.Code, name)
			assert.Contains(t, e.Cause, way.says, name)
			assert.True(t, way.to.untouched(), name)
			assert.Equal(t, "abandoned", way.from.event().Code, "%s: the producer is released at once", name)
		}
	}
}

func TestThePythonClientAndTheSidecarMayBeOfEitherVersion(t *testing.T) {
	t.Parallel()
	released := testbin.Released(t)
	if _, err := exec.LookPath("python3"); err != nil {
		t.Skip("this test needs python3")
	}
	const script = `
import sys
sys.path.insert(0, sys.argv[1])
from kvhaul import Client
with Client.attach(sys.argv[2], timeout=60) as client:
    arena = client.arena()
    client.pull("p", [client.offer("o", arena, [1], 16)], arena, [2])
    events = []
    while len(events) < 2:
        events += client.events(60) or sys.exit("no event came")
    print(*sorted((e.id, e.ok) for e in events))
`
	present, err := filepath.Abs("../../python")
	require.NoError(t, err)
	for client, sidecar := range map[string]*node{
		filepath.Join(released, "python"): start(t, only("shm")), present: startReleased(t, only("shm")),
	} {
		out, err := exec.CommandContext(t.Context(), "python3", "-Bc", script, client, sidecar.Socket).CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Equal(t, "('o', True) ('p', True)\n", string(out))
	}
}
