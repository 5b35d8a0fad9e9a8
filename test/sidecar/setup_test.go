package sidecar

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCachesThatDiffer(t *testing.T) {
	t.Parallel()
	producer := start(t, only("tcp"))
	for _, c := range []struct {
		field        string
		ours, theirs any
	}{
		{"model", "other", "tiny"}, {"dtype", "bfloat16", "float16"}, {"layers", 5, 3},
		{"kv_heads", 2, 4}, {"head_size", 64, 32}, {"format", "rev2", ""},
	} {
		consumer := start(t, object{"transports": []string{"tcp"}, "cache": object{c.field: c.ours, "block_size": 32}})
		event := consumer.pull(c.field, producer.offer(c.field))
		assert.Equal(t, "incompatible", event.Code)
		assert.Contains(t, event.Cause, fmt.Sprintf("%s is %#v here and %#v there", c.field, c.ours, c.theirs))
		assert.True(t, consumer.untouched())
		assert.Equal(t, "abandoned", producer.event().Code)
	}
	move(producer, start(t, nil), "alike")
}

func TestRefusedStarts(t *testing.T) {
	t.Parallel()
	running := start(t, nil)
	inTheWay, foreign := filepath.Join(running.files.Dir, "notes"), filepath.Join(running.files.Dir, "foreign")
	require.NoError(t, os.WriteFile(inTheWay, []byte("precious"), 0o600))
	listener, err := net.Listen("unix", foreign)
	require.NoError(t, err)
	defer listener.Close()
	// This arena cannot be allocated, so a case that has it must be refused before the allocation.
	huge := object{"blocks": 1 << 30}

	for name, c := range map[string]struct {
		settings object
		code     int
		says     string
	}{
		"a sidecar's socket":    {object{"socket": running.files.Socket, "cache": huge}, 1, "in use by another sidecar"},
		"a stranger's socket":   {object{"socket": foreign, "cache": huge}, 1, "in use by another program"},
		"a file":                {object{"socket": inTheWay, "cache": huge}, 1, "is not a socket"},
		"no folder":             {object{"socket": running.files.Dir + "/no/s"}, 1, "create the folder"},
		"a long socket":         {object{"socket": strings.Repeat("s", 102)}, 2, `config.yaml: socket has 102 bytes`},
		"an abstract socket":    {object{"socket": "@kvhaul"}, 2, "any user can reach"},
		"the listen port":       {object{"listen": running.status().Address, "cache": huge}, 1, "address already in use"},
		"the metrics port":      {object{"metrics": running.metricsAddress(), "cache": huge}, 1, "metrics.*address already in use"},
		"a wildcard":            {object{"listen": "0.0.0.0:0"}, 2, `config.yaml:\d+: listen .*set advertise`},
		"no secret":             {object{"listen": "0.0.0.0:0", "advertise": "localhost"}, 2, "set secret_file or KVHAUL_SECRET"},
		"a short secret":        {object{"secret_file": inTheWay}, 2, "secret_file holds a secret of 8 bytes"},
		"too little memory":     {object{"cache": huge}, 1, `needs 24 TiB .* has [\d.]+ [KMGT]iB .*available`},
		"a missing plugin":      {only("absent"), 1, "kvhaul-plugin-absent was not found"},
		"an unknown option":     {object{"transports": []object{{"name": "tcp", "options": object{"steams": 4}}}}, 1, `unknown option "steams"`},
		"two errors in a file":  {object{"atempts": 2, "timeouts": object{"pull": 30}}, 2, `(?s)did you mean attempts.*such as 30s`},
		"a list of no plugins":  {object{"transports": []string{}}, 2, "transports is an empty list"},
		"an option's bad value": {object{"transports": []object{{"name": "tcp", "options": object{"streams": true}}}}, 1, "must be a whole number"},
	} {
		t.Run(name, func(t *testing.T) {
			n := configure(t, c.settings)
			code, stdout, stderr := n.run("serve")
			assert.Equal(t, c.code, code)
			assert.Regexp(t, c.says, stderr)
			assert.NotContains(t, stderr, "precious")
			assert.Empty(t, stdout)
			assert.Empty(t, n.leftovers())
		})
	}

	text, _ := os.ReadFile(inTheWay)
	assert.Equal(t, "precious", string(text))
	assert.FileExists(t, foreign)
	assert.FileExists(t, running.files.Socket)
	move(running, start(t, nil), "undisturbed")
}

func TestSocketsArePrivate(t *testing.T) {
	t.Parallel()
	n := configure(t, nil)
	n.wrapper = []string{"sh", "-c", `umask 0 && exec "$@"`, "sh"}
	n.start()
	for _, path := range []string{n.files.Socket, n.files.Socket + ".arena"} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Equal(t, os.ModeSocket|0o600, info.Mode(), path)
	}
}

func TestAddresses(t *testing.T) {
	t.Parallel()
	for listen, inTicket := range map[string]string{"[::1]:0": `^\[::1\]:\d+$`, "localhost:0": `:[1-9]\d*$`} {
		t.Run(listen, func(t *testing.T) {
			probe, err := net.Listen("tcp", listen)
			if err != nil {
				t.Skip("this machine lacks the address: ", err)
			}
			probe.Close()
			producer := start(t, object{"listen": listen})
			assert.Regexp(t, inTicket, producer.status().Address)
			assert.Equal(t, "tcp", move(producer, start(t, only("tcp")), "r"))
		})
	}
	t.Run("an advertised name", func(t *testing.T) {
		producer := start(t, object{"advertise": "localhost"})
		assert.Regexp(t, `^localhost:[1-9]\d*$`, producer.status().Address)
		assert.Equal(t, "tcp", move(producer, start(t, only("tcp")), "r"))
	})
}
