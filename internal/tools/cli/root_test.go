package cli

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/models"
)

func runLine(t *testing.T, line string) (code int, stdout, stderr string) {
	var out, errs strings.Builder
	code = Run(t.Context(), strings.Fields(line), strings.NewReader(""), &out, &errs)
	return code, out.String(), errs.String()
}

func TestExitCodes(t *testing.T) {
	t.Chdir(t.TempDir())
	for line, want := range map[string]struct {
		code int
		says string
	}{
		"--help":                                 {0, "doctor"},
		"--version":                              {0, "kvhaul " + release},
		"completion bash":                        {0, "__start_kvhaul"},
		"__complete init --model qw":             {0, "qwen3-0.6b"},
		"status --socket absent":                 {1, "no sidecar answers at absent"},
		"sevre":                                  {2, "serve"},
		"serve --port 1":                         {2, "unknown flag"},
		"serve my.yaml":                          {2, "--help"},
		"serve":                                  {2, "kvhaul.yaml: cannot be read"},
		"status --config absent":                 {2, "absent: cannot be read"},
		"doctor --peer nowhere":                  {2, "must be host:port"},
		"init":                                   {2, `"model" not set`},
		"init --model gpt":                       {2, "the presets are"},
		"init --model qwen3-0.6b --tp-size 3":    {2, "must divide kv_heads"},
		"init --model qwen3-0.6b --block-size 0": {2, "at least 1"},
		"init --model qwen3-0.6b --dtype float128": {2, "must be one of"},
	} {
		code, stdout, stderr := runLine(t, line)
		assert.Equal(t, want.code, code, line)
		if code == 0 {
			assert.Contains(t, stdout, want.says, line)
		} else {
			assert.Contains(t, stderr, want.says, line)
			assert.Empty(t, stdout, line)
		}
	}
}

func TestVersion(t *testing.T) {
	for stamp, want := range map[string][2]string{
		"(devel)":                            {release, ""},
		"v1.2.3":                             {"1.2.3", ""},
		"v0.0.0-20260102030405-0123456789ab": {release, "0123456789ab"},
		"v1.2.4-0.20260102030405-0123456789ab+dirty": {release, "0123456789ab+dirty"},
	} {
		v := versionOf(stamp)
		assert.Equal(t, want, [2]string{v.Version, v.Commit}, stamp)
	}
	_, stdout, _ := runLine(t, "version --json")
	var printed version
	require.NoError(t, json.Unmarshal([]byte(stdout), &printed))
	assert.Equal(t, buildVersion(), printed)
}

func TestInitWritesAConfigThatLoads(t *testing.T) {
	t.Chdir(t.TempDir())
	bytesPerToken := map[string]int{"llama-3.1-8b": 131072, "llama-3.1-70b": 327680, "qwen3-0.6b": 114688, "deepseek-v3": 70272}
	for _, name := range models.Names() {
		code, _, stderr := runLine(t, "init --blocks 10 --model "+strings.ToUpper(name)+" -o "+name+".yaml")
		require.Equal(t, 0, code, stderr)
		config, err := host.LoadConfig(name + ".yaml")
		require.NoError(t, err)
		assert.Equal(t, 160*bytesPerToken[name], config.Cache.Bytes(), name)
	}

	const model = `{"num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}`
	require.NoError(t, os.WriteFile("config.json", []byte(model), 0o600))
	code, _, stderr := runLine(t, "init --model config.json")
	assert.Equal(t, 2, code)
	assert.Contains(t, stderr, "--dtype")

	code, _, _ = runLine(t, "init --model config.json --dtype fp8 -o config.json")
	assert.Equal(t, 1, code)
	kept, _ := os.ReadFile("config.json")
	assert.Equal(t, model, string(kept))

	_, stdout, _ := runLine(t, `init --model . --dtype fp8 --model-id a:"#b --tp-size 2 --tp-rank 1`)
	// Every key that is commented out must load too.
	keys := strings.NewReplacer("# name:", "name:", "# metrics:", "metrics:", "# advertise:", "advertise:", "# secret_file:", "secret_file:",
		"# allowed", "allowed", "# format:", "format:", "# order:", "order:", "# - name", "- name", "#   optional", "  optional",
		"# timeouts:", "timeouts:", "# attempts:", "attempts:", "# checksum:", "checksum:", "# log:", "log:")
	require.NoError(t, os.WriteFile("all.yaml", []byte(keys.Replace(stdout)), 0o600))
	config, err := host.LoadConfig("all.yaml")
	require.NoError(t, err)
	assert.Equal(t, []any{`a:"#b`, 1, 3}, []any{config.Cache.Model, config.Cache.TPRank, len(config.Transports)})
}
