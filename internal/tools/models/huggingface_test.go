package models

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func save(t testing.TB, folder, text string) string {
	dir := filepath.Join(t.TempDir(), folder)
	require.NoError(t, os.MkdirAll(dir, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(text), 0o600))
	return dir
}

const sizes = `"num_hidden_layers": 6, "num_attention_heads": 12, "hidden_size": 768`

var shapes = map[string]Model{
	`{` + sizes + `, "torch_dtype": "float16"}`:                               {DType: "float16", Layers: 6, KVHeads: 12, HeadSize: 64},
	`{` + sizes + `, "num_key_value_heads": 4, "head_dim": null}`:             {Layers: 6, KVHeads: 4, HeadSize: 64},
	`{` + sizes + `, "num_key_value_heads": 4.0, "head_dim": 128}`:            {Layers: 6, KVHeads: 4, HeadSize: 128},
	`{` + sizes + `, "kv_lora_rank": 512, "qk_rope_head_dim": 64}`:            {Layers: 6, KVHeads: 1, HeadSize: 576, MLA: true},
	`{` + sizes + `, "multi_query": true, "num_kv_heads": 12}`:                {Layers: 6, KVHeads: 1, HeadSize: 64},
	`{` + sizes + `, "model_type": "gemma3_text", "limit": [0, Infinity]}`:    {Layers: 6, KVHeads: 12, HeadSize: 256},
	`{"dtype": "bfloat16", "hidden_size": 5, "text_config": {` + sizes + `}}`: {DType: "bfloat16", Layers: 6, KVHeads: 12, HeadSize: 64},
	"\uFEFF{\r\n" + `"n_layer": 2, "n_head": 4, "n_embd": 64}`:                {Layers: 2, KVHeads: 4, HeadSize: 16},
}

func TestFromHuggingFace(t *testing.T) {
	for text, want := range shapes {
		got, notes, err := FromHuggingFace(save(t, "Folder", text))
		want.ID = "Folder"
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
		assert.Empty(t, notes, text)
	}

	got, notes, err := FromHuggingFace(save(t, "models--org--a--b/snapshots/1f", `{`+sizes+`, "layer_types": [{}, "linear_attention"]}`))
	require.NoError(t, err)
	assert.Equal(t, "org/a--b", got.ID)
	assert.Len(t, notes, 1)
}

func TestFromHuggingFaceDoesNotGuess(t *testing.T) {
	for text, says := range map[string]string{
		`[]`:                                 "not a model's config.json",
		`{"vision_config": {` + sizes + `}}`: "num_hidden_layers is missing",
		`{"text_config": {"num_hidden_layers": 2}}`:         "num_attention_heads is missing",
		`{` + sizes + `, "num_key_value_heads": [1, 2]}`:    "num_key_value_heads is missing",
		`{` + sizes + `, "head_dim": "128"}`:                "head_dim is missing",
		`{` + sizes + `, "kv_lora_rank": 512}`:              "qk_rope_head_dim is missing",
		`{` + sizes + `, "head_dim": 96, "v_head_dim": 64}`: "differ in size",
	} {
		_, _, err := FromHuggingFace(save(t, "m", text))
		assert.ErrorContains(t, err, says, text)
	}
}

func FuzzFromHuggingFace(f *testing.F) {
	for text := range shapes {
		f.Add([]byte(text))
	}
	path := filepath.Join(f.TempDir(), "config.json")
	f.Fuzz(func(t *testing.T, text []byte) {
		require.NoError(t, os.WriteFile(path, text, 0o600))
		if m, _, err := FromHuggingFace(path); err == nil {
			require.Positive(t, min(m.Layers, m.KVHeads, m.HeadSize))
		}
	})
}
