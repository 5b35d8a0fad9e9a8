package models

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func save(t testing.TB, folder, text string) string {
	dir := filepath.Join(t.TempDir(), folder)
	require.NoError(t, os.MkdirAll(dir, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(text), 0o600))
	return dir
}

// summary writes each group as its name and layers x heads x vectors x head size.
func summary(m Model) string {
	if m.Groups == nil {
		return strings.TrimSuffix(fmt.Sprintf("plain %dx%dx%d mla=%t", m.Layers, m.KVHeads, m.HeadSize, m.MLA), " mla=false")
	}
	var all []string
	for _, g := range m.Groups {
		s := fmt.Sprintf("%s %dx%dx%dx%d %s", g.Name, g.Layers, g.KVHeads, g.Vectors, g.HeadSize, g.DType)
		if g.Window > 0 {
			s += fmt.Sprint("last ", g.Window)
		}
		all = append(all, strings.TrimSpace(s))
	}
	return strings.Join(all, ", ")
}

const (
	sizes  = `"num_hidden_layers": 6, "num_attention_heads": 12, "hidden_size": 768`
	gqa    = `"num_key_value_heads": 4, "head_dim": 32`
	mla    = `"kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128`
	mamba2 = `"mamba_n_heads": 48, "mamba_expand": 2, "mamba_n_groups": 2, "mamba_d_state": 10, "mamba_d_conv": 4`
	delta  = `"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_num_value_heads": 4, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 4`
)

// of returns a file of that family with sizes and more keys, of which the last wins.
func of(family string, keys ...string) string {
	return fmt.Sprintf(`{"model_type": %q, %s}`, family, strings.Join(append([]string{sizes}, keys...), ", "))
}

// types spells out a list of layer types.
func types(key, letters string) string {
	words := strings.NewReplacer("F", `"full_attention",`, "S", `"sliding_attention",`, "L", `"linear_attention",`,
		"A", `"attention",`, "M", `"mamba",`, "H", `"hybrid",`, "E", `"moe",`).Replace(letters)
	return fmt.Sprintf(`%q: [%s]`, key, strings.TrimSuffix(words, ","))
}

func blocks(attentions ...string) string {
	return fmt.Sprintf(`"num_hidden_layers": %d, "num_key_value_heads": null, "block_configs": [{"attention": {%s}}]`,
		len(attentions), strings.Join(attentions, `}}, {"attention": {`))
}

var caches = [][2]string{
	{`{` + sizes + `}`, "plain 6x12x64"},
	{`{"n_layer": 2, "n_head": 4, "n_embd": 64, "multi_query": true}`, "plain 2x1x16"},
	{of("llama", `"num_key_value_heads": 4.0, "head_dim": null`), "plain 6x4x64"},
	{of("chatglm", `"kv_channels": 16, "multi_query_attention": true, "multi_query_group_num": 2`), "plain 6x2x16"},
	{of("mpt", `"attn_config": {"attn_type": "multiquery_attention"}`), "plain 6x1x64"},
	{of("mistral", gqa, `"sliding_window": 100`), "plain 6x4x32"},
	{of("qwen2", gqa, `"use_sliding_window": false, "sliding_window": 100, "max_window_layers": 2`), "plain 6x4x32"},
	{of("granitemoehybrid", gqa, mamba2, types("layer_types", "AAAAAA")), "plain 6x4x32"},
	{of("deepseek_v3", mla), "plain 6x1x576 mla=true"},
	{of("new", gqa), "plain 6x4x32"},

	// Defaults.
	{`{"model_type": "llava", "hidden_size": 5, "text_config": {"model_type": "llama"}}`, "plain 32x32x128"},
	{of("falcon", `"num_kv_heads": 12`), "plain 6x1x64"},
	{of("falcon", `"num_kv_heads": 4, "new_decoder_architecture": true`), "plain 6x4x64"},
	{of("qwen3", `"num_key_value_heads": 4`), "plain 6x4x128"},
	{`{"model_type": "gemma3", "text_config": {"num_hidden_layers": 13, "hidden_size": 8, "sliding_window": 9}}`, "sliding 11x4x2x256 last 9, full 2x4x2x256"},

	// Windows.
	{of("qwen2", gqa, `"use_sliding_window": true, "sliding_window": 9, "max_window_layers": 2`), "full 2x4x2x32, sliding 4x4x2x32 last 9"},
	{of("new", gqa, types("layer_types", "SFSFSS"), `"sliding_window": 9`), "sliding 4x4x2x32 last 9, full 2x4x2x32"},
	{of("llama4_text", gqa, `"no_rope_layers": []`), "chunked 5x4x2x32 last 8192, full 1x4x2x32"},
	{of("llama4_text", gqa, `"no_rope_layers": [0, 1, 0, 1, 0, 0]`), "full 4x4x2x32, chunked 2x4x2x32 last 8192"},
	{of("gemma3n_text", gqa, `"num_kv_shared_layers": 1`), "sliding 4x4x2x32 last 512, full 1x4x2x32"},

	// Layers of several shapes.
	{
		of("gemma4_text", gqa, types("layer_types", "SSFSSF"), `"sliding_window": 9, "global_head_dim": 80, "num_global_key_value_heads": 2, "attention_k_eq_v": true`),
		"sliding 4x4x2x32 last 9, full 2x2x2x80",
	},
	{
		of("gemma4_text", gqa, types("layer_types", "SSFSSF"), `"sliding_window": 9, "num_global_key_value_heads": 2, "num_kv_shared_layers": 2`),
		"sliding 3x4x2x32 last 9, full 1x4x2x512",
	},
	{of("llama", `"per_layer_config": {"02": {"head_dim": 8}}`), "full 5x12x2x64, full_2 1x12x2x8"},
	{of("nemotron-nas", blocks(`"n_heads_in_group": 3`, `"no_op": true`, `"replace_with_linear": true`, `"n_heads_in_group": 3`)), "plain 2x4x64"},
	{of("nemotron-nas", blocks(`"n_heads_in_group": 3`, `"n_heads_in_group": 6`)), "full 1x4x2x64, full_2 1x2x2x64"},
	{of("new", gqa, `"v_head_dim": 16`), "full_k 6x4x1x32, full_v 6x4x1x16"},
	{
		of("mimo_v2_flash", gqa, `"v_head_dim": 16, "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0], "sliding_window": 9`,
			`"swa_num_key_value_heads": 6, "swa_head_dim": 8, "swa_v_head_dim": 8`),
		"full_k 2x4x1x32, full_v 2x4x1x16, sliding 4x6x2x8 last 9",
	},
	{`{"architectures": ["LongcatFlashForCausalLM"], "num_layers": 3, ` + mla + `}`, "plain 6x1x576 mla=true"},

	// Index keys.
	{of("deepseek_v32", mla, `"index_head_dim": 128, "index_topk": 9`), "full 6x1x1x576, index 6x1x1x128"},
	{of("glm_moe_dsa", mla, `"index_head_dim": 128, "index_topk_freq": 4`), "full 6x1x1x576, index 3x1x1x128"},
	{of("glm_moe_dsa", mla, `"index_head_dim": 128, "num_hidden_layers": 2, "indexer_types": ["full", "shared"]`), "full 2x1x1x576, index 1x1x1x128"},

	// States.
	{of("mamba", `"expand": 2, "state_size": 16, "conv_kernel": 4`), "conv 6x1536x1x3, state 6x1536x1x16"},
	{
		of("jamba", gqa, `"attn_layer_period": 4, "attn_layer_offset": 1, "mamba_expand": 2, "mamba_d_state": 16, "mamba_d_conv": 4`),
		"conv 4x1536x1x3, state 4x1536x1x16, full 2x4x2x32",
	},
	{of("bamba", gqa, mamba2, `"attn_layer_indices": [0, 4]`), "full 2x4x2x32, conv_x 4x48x1x96, conv_b 4x2x1x30, conv_c 4x2x1x30, state 4x48x1x320"},
	{
		of("falcon_h1", gqa, mamba2, `"mamba_d_ssm": 96, "mamba_d_head": "auto"`),
		"full 6x4x2x32, conv_x 6x48x1x6, conv_b 6x2x1x30, conv_c 6x2x1x30, state 6x48x1x20",
	},
	{
		of("zamba2", mamba2, types("layers_block_type", "MMHMMH"), `"attention_head_dim": 128, "kv_channels": 64`),
		"conv_x 6x48x1x96, conv_b 6x2x1x30, conv_c 6x2x1x30, state 6x48x1x320, full 2x12x2x128",
	},
	{
		of("nemotron_h", gqa, mamba2, `"mamba_head_dim": 5, "hybrid_override_pattern": "M-M*EM"`),
		"conv_x 3x48x1x15, conv_b 3x2x1x30, conv_c 3x2x1x30, state 3x48x1x50 float32, full 1x4x2x32",
	},
	{of("lfm2", gqa, `"conv_L_cache": 3, "full_attn_idxs": [2]`), "conv 5x768x1x2, full 1x4x2x32"},
	{
		of("qwen3_5_text", gqa, delta, `"full_attention_interval": 3, "mamba_ssm_dtype": "float32"`),
		"conv_q 4x2x1x24, conv_k 4x2x1x24, conv_v 4x4x1x48, state 4x4x1x128 float32, full 2x4x2x32",
	},
	{
		of("kimi_linear", mla, `"linear_attn_config": {"full_attn_layers": [1, 6], "kda_layers": [2, 3, 4, 5], "num_heads": 2, "head_dim": 8, "short_conv_kernel_size": 4}`),
		"full 2x1x1x576, conv_q 4x2x1x24, conv_k 4x2x1x24, conv_v 4x2x1x24, state 4x2x1x64 float32",
	},
	{of("minimax_m1", gqa, `"attn_type_list": [0, 0, 1, 0, 0, 0]`), "state 5x12x1x1024, full 1x4x2x32"},
}

func TestFromHuggingFace(t *testing.T) {
	for _, c := range caches {
		got, _, err := FromHuggingFace(save(t, "m", c[0]))
		assert.NoError(t, err, c[0])
		assert.Equal(t, c[1], summary(got), c[0])
	}
}

var refusals = [][2]string{
	{`[]`, "not a model's config.json"},
	{`null`, "not a model's config.json"},
	{"{\n\"a\": NaN,\n}", "line 3: this is not valid JSON"},
	{`{"vision_config": {` + sizes + `}}`, "num_hidden_layers is missing"},
	{`{"text_config": {"num_hidden_layers": 2}}`, "num_attention_heads is missing"},
	{of("llama", `"num_key_value_heads": [1, 2]`), "num_key_value_heads is not a whole number"},
	{of("llama", `"head_dim": NaN`), "head_dim is not a whole number"},
	{of("llama", `"num_hidden_layers": 1e9`), "num_hidden_layers is not a whole number from 1 to 4096"},
	{of("llama", `"hidden_size": 100`), "head_dim is missing"},
	{of("deepseek_v3", `"kv_lora_rank": 512`), "qk_rope_head_dim is missing"},

	// A default that init does not have.
	{of("deepseek_v3"), "kv_lora_rank is missing"},
	{of("mixtral"), "num_key_value_heads is missing"},
	{`{"model_type": "voxtral", "text_config": ` + of("llama") + `}`, "head_dim is missing"},
	{of("cwm", gqa), "layer_types is missing"},
	{of("new"), `the family "new", so it assumes no default: num_key_value_heads is missing; head_dim is missing`},
	{`{"model_type": "new", "text_config": {` + sizes + `}}`, `the family "new"`},

	// Signs of a cache that it does not understand.
	{of("new", gqa, mamba2), `"mamba_d_conv", "mamba_d_state", "mamba_expand"`},
	{of("new", gqa, types("layer_types", "LLFLLF")), `"linear_attention" layers in layer_types`},
	{of("new", gqa, `"sliding_window": 9`), `"sliding_window"`},
	{of("qwen2_moe", gqa, `"use_sliding_window": true`), `"use_sliding_window"`},
	{of("new", gqa, `"odd_layers_share": true`), `"odd_layers_share"`},
	{of("new", mla, `"index_head_dim": 128`), `"index_head_dim"`},
	{of("new", gqa, `"total_ut_steps": 4, "rms_norm_eps": 1`), `understand "total_ut_steps".`},
	{of("llama", `"num_loops": 2, "global_head_dim": 8`), `"global_head_dim", "num_loops"`},
	{of("llama", `"per_layer_config": {"1": {"kv_lora_rank": 8}}`), `"kv_lora_rank" in per_layer_config`},
	{of("nemotron-nas", blocks(`"n_heads_in_group": 3, "window_length": 9`)), `"window_length" in block_configs`},
	{`{"is_encoder_decoder": true, "text_config": ` + of("llama") + `}`, `"is_encoder_decoder"`},

	// Files at odds with themselves.
	{of("llama", types("layer_types", "FFF")), "layer_types has 3 entries for 6 layers"},
	{of("llama", types("layers_block_type", "EEEEEE")), "no layer keeps a cache"},
	{of("bamba", gqa, mamba2, `"attn_layer_indices": ["1"]`), "attn_layer_indices is not a list of layer numbers"},
	{of("minimax_m1", gqa, `"attn_type_list": [0]`), "attn_type_list does not have an entry for each layer"},
	{of("kimi_linear", mla, `"linear_attn_config": {"full_attn_layers": [1], "kda_layers": [2]}`), "does not list each layer once"},
}

func TestFromHuggingFaceDoesNotGuess(t *testing.T) {
	for _, c := range refusals {
		_, _, err := FromHuggingFace(save(t, "m", c[0]))
		assert.ErrorContains(t, err, c[1], c[0])
	}
}

func TestNameTypeAndNotes(t *testing.T) {
	got, notes, err := FromHuggingFace(save(t, "models--org--a--b/snapshots/1f", `{"torch_dtype": "float16", "text_config": `+of("llama")+`}`))
	require.NoError(t, err)
	assert.Equal(t, []string{"org/a--b", "float16"}, []string{got.ID, got.DType})
	assert.Empty(t, notes)

	got, notes, err = FromHuggingFace(save(t, "Folder", of("new", gqa, `"num_nextn_predict_layers": 1, "quantization_config": {"kv_cache_quant_algo": "FP8"}`)))
	require.NoError(t, err)
	assert.Equal(t, "Folder", got.ID)
	assert.Regexp(t, `family "new".*draft layers.*--dtype`, strings.Join(notes, " "))
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	plain := of("llama", `"_name_or_path": "a \" NaN"`)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
	require.NoError(t, err)
	var tensors strings.Builder
	for i := 0; tensors.Len() < 3<<20; i++ {
		fmt.Fprintf(&tensors, `"model.layers.%d.self_attn.kv_proj": {"bits": 4, "group_size": 128},`, i)
	}
	for name, text := range map[string]string{
		"mark":       "\uFEFF" + plain,
		"UTF-16":     wide,
		"CRLF":       strings.ReplaceAll(plain, ", ", ",\r\n\t") + "\r\n",
		"not finite": `{"limit": [-Infinity, Infinity, NaN],` + plain[1:],
		"3 MiB":      `{"quantization_config": {` + tensors.String() + `"bits": 8},` + plain[1:],
	} {
		got, _, err := FromHuggingFace(save(t, "m", text))
		assert.NoError(t, err, name)
		assert.Equal(t, Model{ID: `a " NaN`, Layers: 6, KVHeads: 12, HeadSize: 64}, got, name)
	}
	_, _, err = FromHuggingFace("/dev/zero")
	assert.ErrorContains(t, err, "larger than 16 MiB")
}

func TestFamiliesNameWhatExists(t *testing.T) {
	for name, f := range families() {
		assert.Contains(t, slices.Collect(maps.Keys(placements)), f.Placement, name)
		assert.True(t, f.State == "" || states[f.State] != nil, name)
	}
}

func FuzzFromHuggingFace(f *testing.F) {
	for _, c := range slices.Concat(caches, refusals) {
		f.Add([]byte(c[0]))
	}
	path := filepath.Join(f.TempDir(), "config.json")
	f.Fuzz(func(t *testing.T, text []byte) {
		require.NoError(t, os.WriteFile(path, text, 0o600))
		m, _, err := FromHuggingFace(path)
		if err == nil && m.Groups == nil {
			require.Positive(t, min(m.Layers, m.KVHeads, m.HeadSize))
		}
		for _, g := range m.Groups {
			require.Positive(t, min(g.Layers, g.KVHeads, g.Vectors, g.HeadSize))
		}
	})
}
