package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
)

// minimalYAML is one line, so that what a test adds to it starts on line 2.
const minimalYAML = "cache: {model: m, dtype: half, layers: 2, kv_heads: 4, head_size: 8, blocks: 10}\n"

const fullYAML = `# é
name: decode/0 😀
listen: "[::1]:0"
cache:
  model: org/Model
  dtype: BF16
  layers: 32
  kv_heads: 8
  head_size: 128
  blocks: 1024
  format: 1.10

transports:
  - name: TCP
    optional: true
    env: {DEBUG: 1, EMPTY: }
    options:
      streams: 4
      interfaces: [eth0, eth1]
      params: {a: 1, b: x}
timeouts: {pull: 1m30s, drain: 0s}
checksum: true
`

const fullJSON = `{
	"name": "decode\/0 \ud83d\ude00", "listen": "[::1]:0", "advertise": null,
	"cache": {"model": "org/Model", "dtype": "BF16", "layers": 32, "kv_heads": 8, "head_size": 128, "blocks": 1024.0, "format": 1.10},
	"transports": [{"name": "TCP", "optional": true, "env": {"DEBUG": 1, "EMPTY": null},
		"options": {"streams": 4, "interfaces": ["eth0", "eth1"], "params": {"a": 1, "b": "x"}}}],
	"timeouts": {"pull": "1m30s", "drain": "0s"},
	"checksum": true
}`

func loadText(t *testing.T, text string) (Config, error) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("f", []byte(text), 0o600))
	return LoadConfig("f")
}

func TestLoadConfigAsPeopleSaveIt(t *testing.T) {
	want := Config{
		Name: "decode/0 😀", Listen: "[::1]:0", Socket: "kvhaul.sock", Attempts: 1, Checksum: true,
		Cache: Cache{
			Model: "org/Model", DType: "BF16", Layers: 32, KVHeads: 8, HeadSize: 128, Blocks: 1024, BlockSize: 16,
			Format: "1.10", Order: []string{"layer", "kv", "block", "token", "head"}, TPSize: 1, PPSize: 1,
		},
		Transports: []Transport{{
			Name: "tcp", Optional: true, Env: map[string]string{"DEBUG": "1", "EMPTY": ""},
			Options: map[string]string{"streams": "4", "interfaces": "eth0,eth1", "params": `{"a":"1","b":"x"}`},
		}},
		Timeouts: Timeouts{Start: 10 * time.Second, Pull: 90 * time.Second, Hold: 10 * time.Minute, Stall: 5 * time.Second, Lease: 30 * time.Second, Drain: 1},
		Log:      Log{Level: "info", Format: "text"},
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(fullJSON)
	require.NoError(t, err)
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(fullYAML) }

	for name, text := range map[string]string{
		"YAML":             fullYAML,
		"JSON":             fullJSON,
		"a BOM and CRLF":   "\uFEFF" + edit("\n", "\r\n"),
		"JSON with a BOM":  "\uFEFF" + fullJSON,
		"UTF-16":           utf16,
		"a stray tab":      edit("\n\n", "\n\t\n"),
		"document markers": "---\n" + fullYAML + "---\n",
		"other spellings":  edit("true", "Yes", "1m30s", "90 S", "1024", "1_024", "32", `"032"`) + "log: {level: INFO}\n",
		"empty values":     fullYAML + "attempts:\nlog: ~\nsocket: ''\nallowed_networks: []\n",
		"a merge":          edit("  layers: 32", "  <<: [{layers: 32, blocks: 5}, {layers: 6}]"),
	} {
		got, err := loadText(t, text)
		assert.NoError(t, err, name)
		assert.Equal(t, want, got, name)
	}

	got, err := loadText(t, minimalYAML+"transports: [SHM, {name: a, env: &e {K: v}}, {name: b, env: *e}]")
	require.NoError(t, err)
	env := map[string]string{"K": "v"}
	assert.Equal(t, []Transport{{Name: "shm"}, {Name: "a", Env: env}, {Name: "b", Env: env}}, got.Transports)
}

func TestLoadConfigReportsEverythingAtOnce(t *testing.T) {
	_, err := loadText(t, `lisen: 127.0.0.1:1
cache:
  model: m
  dtype: bfloat61
  layers: many
  kv_heads: 8
  blocks: 4
  block_size: 0
transports:
  - name: tcp
  - name: TCP
timeouts:
  pull: 30
`)
	assert.EqualError(t, err, `f:1: lisen is not a known key: did you mean listen?
f:2: cache.head_size is required, and must be at least 1
f:4: cache.dtype is "bfloat61", and must be one of bfloat16, float16, float32, fp8_e4m3, fp8_e5m2, int8, uint8: did you mean bfloat16?
f:5: cache.layers is "many", and must be a whole number in plain digits, such as 1024
f:8: cache.block_size is "0", and must be at least 1
f:11: transports[1].name is "tcp" for the second time
f:13: timeouts.pull is "30", and must be a duration with a unit, such as 30s or 30ms`)
	first, ok := errors.AsType[*ConfigError](err)
	require.True(t, ok)
	assert.Equal(t, []any{"f", 1, "lisen"}, []any{first.File, first.Line, first.Key})
}

const groupsYAML = `cache:
  model: m
  pp_size: 2
  groups:
    - {name: full, dtype: BF16, layers: 4, layer_range: [1, 3], kv_heads: 2, head_size: 8, blocks: 3}
    - {name: none, dtype: int8, layers: 4, layer_range: [], kv_heads: 2, head_size: 8, blocks: 3}
    - name: state
      dtype: float32
      layers: 5
      kv_heads: 1
      vectors: 1
      head_size: 10
      blocks: 2
      block_size: 1
`

func TestLoadConfigWithGroups(t *testing.T) {
	got, err := loadText(t, groupsYAML)
	require.NoError(t, err)
	require.NoError(t, got.Validate())
	assert.Equal(t, 8192+5*2*10*4, got.Cache.Bytes(), "the first group has 6,144 bytes, and the next starts on a page")

	for change, says := range map[[2]string]string{
		{"pp_size: 2", "blocks: 9"}:        "f:3: cache.blocks cannot stand beside groups",
		{"pp_size: 2", "block_size: 32"}:   "f:3: cache.block_size cannot stand beside groups",
		{"pp_size: 2", "pp_rank: 1"}:       "f:3: cache.pp_rank is 1, and must be from 0 to 0",
		{"[1, 3]", "[3, 1]"}:               "f:5: cache.groups[0].layer_range is [3 1], and must be",
		{"[1, 3]", "[1]"}:                  "f:5: cache.groups[0].layer_range is [1], and must be",
		{"BF16", "bfloat61"}:               "did you mean bfloat16?",
		{"name: none", "name: full"}:       `f:6: cache.groups[1].name is "full" for the second time`,
		{"name: state", "name: a state"}:   `f:7: cache.groups[2].name is "a state"`,
		{"vectors: 1", "vectors: 0"}:       `f:11: cache.groups[2].vectors is "0", and must be at least 1`,
		{"vectors: 1", "mla: true"}:        "f:11: cache.groups[2].mla is not a known key: a group with one latent vector has vectors: 1",
		{"block_size: 1", "block_size: 0"}: `f:14: cache.groups[2].block_size is "0", and must be at least 1`,
	} {
		_, err := loadText(t, strings.Replace(groupsYAML, change[0], change[1], 1))
		assert.ErrorContains(t, err, says)
	}
	_, err = loadText(t, strings.Replace(minimalYAML, "model:", "pp_size: 2, model:", 1))
	assert.ErrorContains(t, err, "cache.pp_size is 2, which needs groups")
}

func TestLoadConfigRefuses(t *testing.T) {
	for added, says := range map[string]string{
		"Checksum: true":                                 "f:2: Checksum is not a known key: did you mean checksum?",
		"block_size: 16":                                 "f:2: block_size is not a known key: it belongs under cache",
		"log: {attempts: 2}":                             "f:2: log.attempts is not a known key: it belongs at the top level",
		"timeouts: {zzzzz: 1s}":                          "the keys here are drain, hold, lease, pull, stall, start",
		"secret: hunter2":                                "f:2: secret is not a known key: name a file that holds it in secret_file",
		`"\e[2J": 1`:                                     `f:2: \x1b[2J is not a known key`,
		"name: a\nname: b":                               "f:3: name is given again, after line 2",
		"name: [a]":                                      "f:2: name is a list, and must be a single value",
		"attempts: 0":                                    "must be at least 1",
		"attempts: 1.000":                                "must be a whole number",
		"attempts: 99999999999999999999":                 "must be far smaller",
		"checksum: maybe":                                "must be true or false",
		"timeouts: {stall: 0s}":                          "must be more than 0",
		"timeouts: {hold: -1s}":                          "f:2: timeouts.hold is -1s",
		"timeouts: 5s":                                   "must be a map of keys to values",
		"transports: []":                                 "f:2: transports is an empty list",
		"transports: shm, tcp":                           "must be a list",
		"allowed_networks:\n- 10.0.0.0/8\n- lan":         "f:4: allowed_networks[1]",
		"transports: [{name: a, env: {A: [1]}}]":         "transports[0].env.A is a list",
		"transports: [{name: a, env: {A=1}}]":            "write NAME: value",
		`transports: [{name: a, options: {l: ["a,b"]}}]`: "an entry with a comma",
		"log:\n\tlevel: info":                            "f:3: YAML is indented with spaces",
		"name:\u00a0a\nattempts: 2":                      "f:2: this line has a no-break space",
		"// ours\nname: a":                               "f:2: JSON has no comments",
		"```":                                            "f:2: this line is Markdown",
		"listen: [::1]:5600":                             "f:2: an IPv6 address needs quotes",
		"name: \"a\n":                                    "f:2: this is not valid YAML",
		"# caf\xe9":                                      "f:2: this is not UTF-8",
		"---\nname: b":                                   "f:2: a second document",
		"log: &l {<<: *l}":                               "has more than 100000 values",
		"# " + strings.Repeat("x", 1<<20):                "f: is larger than 1 MiB",
	} {
		_, err := loadText(t, minimalYAML+added)
		if assert.ErrorContains(t, err, says, "%.80s", added) {
			assert.NotContains(t, err.Error(), "\n", "one mistake is one error")
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}
	for text, says := range map[string]string{
		"# nothing\n":            "f: is empty",
		"hunter2":                "f:1: this is not a config, which has lines of `key: value`",
		"{\n\"a\": 1\n\"b\": 2}": `f:3: this is not valid JSON: invalid character '"' after object key:value pair`,
		strings.Replace(fullJSON, "checksum", "checksun", 1): "f:7: checksun is not a known key: did you mean checksum?",
	} {
		_, err := loadText(t, text)
		assert.EqualError(t, err, says)
	}
	_, err := LoadConfig("absent")
	assert.EqualError(t, err, "absent: cannot be read: no such file or directory")
}

func TestLoadConfigOnTheExamples(t *testing.T) {
	files, _ := filepath.Glob("../examples/configs/*")
	require.NotEmpty(t, files)
	for _, file := range append(files, "../examples/curl/prefill.yaml", "../examples/curl/decode.yaml") {
		_, err := LoadConfig(file)
		assert.NoError(t, err)
	}
}

// FuzzLoadConfig checks that whatever loads is valid and survives being saved, and that every
// refusal is a ConfigError that is safe to print.
func FuzzLoadConfig(f *testing.F) {
	for _, text := range []string{minimalYAML, fullYAML, fullJSON, minimalYAML + "log: &l {<<: [*l, {level: warn}]}"} {
		f.Add([]byte(text))
	}
	f.Add([]byte("cache: {model: m, pp_size: 2, groups: [{name: a, dtype: int8, layers: 4, layer_range: [1, 3], " +
		"kv_heads: 2, vectors: 1, head_size: 8, blocks: 2}]}\nother_secret_files: [a]\nport_offset: 1"))
	path := filepath.Join(f.TempDir(), "f")
	load := func(t *testing.T, text []byte) (Config, error) {
		require.NoError(t, os.WriteFile(path, text, 0o600))
		return LoadConfig(path)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		config, err := load(t, text)
		if err != nil {
			require.ErrorAs(t, err, new(*ConfigError))
			require.NotContains(t, err.Error(), "\x1b")
			return
		}
		require.Positive(t, config.Cache.Bytes())
		saved, err := yaml.Marshal(config.Cache)
		require.NoError(t, err)
		again, err := load(t, fmt.Appendf(nil, "cache:\n  %s", strings.ReplaceAll(string(saved), "\n", "\n  ")))
		require.NoError(t, err, "%s", saved)
		require.Equal(t, config.Cache.Bytes(), again.Cache.Bytes())
	})
}

func TestTransportDefaultsHoldForTheTransportsOfAnOverlayToo(t *testing.T) {
	overlay := filepath.Join(t.TempDir(), "overlay.yaml")
	require.NoError(t, os.WriteFile(overlay, []byte("transports: [{name: nixl, options: {near: mine}}, TCP, shm]"), 0o600))
	config, err := loadText(t, `
cache: {model: m, dtype: int8, layers: 1, kv_heads: 1, head_size: 1, blocks: 1}
overlay_file: `+overlay+`
transport_defaults: [{name: tcp, options: {port: 6600}}, {name: nixl, options: {near: gpu}}, {name: nixl, options: {devices: [a, b]}}]`)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"near": "mine", "devices": "a,b"}, config.Transports[0].Options)
	assert.Equal(t, map[string]string{"port": "6600"}, config.Transports[1].Options)
	assert.Empty(t, config.Transports[2].Options)
}
