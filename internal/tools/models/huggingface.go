package models

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/internal/text/document"
)

// FromHuggingFace reads a model's config.json, given the file or its folder. The notes warn of
// model state that the cache does not cover. DType is empty if the file names none.
func FromHuggingFace(path string) (m Model, notes []string, err error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "config.json")
	}
	tree, bad := document.Read(path)
	if bad != nil {
		return Model{}, nil, fmt.Errorf("%s: %w", path, bad)
	}
	var decoded map[string]any
	if err := tree.Decode(&decoded); err != nil {
		return Model{}, nil, fmt.Errorf("%s: this is not a model's config.json, which is one object with each key once", path)
	}
	top := hfConfig(decoded)
	llm := top.languageModel()
	if m, err = llm.shape(); err != nil {
		return Model{}, nil, fmt.Errorf("%s: %w", path, err)
	}
	m.DType = cmp.Or(llm.text("dtype"), llm.text("torch_dtype"), top.text("dtype"), top.text("torch_dtype"))
	m.ID = cmp.Or(cachedID(path), top.text("_name_or_path"), folderName(path))
	return m, llm.notes(), nil
}

// hfConfig is one object of a config.json.
type hfConfig map[string]any

// languageModel finds the part of a multimodal model that has the KV cache.
func (s hfConfig) languageModel() hfConfig {
	for _, key := range []string{"text_config", "llm_config", "language_config", "thinker_config"} {
		if inner := s.object(key); inner != nil {
			return inner.languageModel()
		}
	}
	return s
}

func (s hfConfig) shape() (Model, error) {
	m := Model{Layers: s.number("num_hidden_layers", "num_layers", "n_layer", "n_layers")}
	if m.Layers == 0 {
		return m, missing("num_hidden_layers")
	}
	if latent := s.number("kv_lora_rank"); latent > 0 {
		m.MLA, m.KVHeads, m.HeadSize = true, 1, latent+s.number("qk_rope_head_dim")
		if s["qk_rope_head_dim"] == nil {
			return m, missing("qk_rope_head_dim")
		}
		return m, nil
	}

	heads := s.number("num_attention_heads", "n_head", "n_heads")
	if heads == 0 {
		return m, missing("num_attention_heads")
	}
	var err error
	if m.KVHeads, err = s.kvHeads(heads); err != nil {
		return m, err
	}
	if m.HeadSize, err = s.headSize(heads); err != nil {
		return m, err
	}
	if values := s.number("v_head_dim"); values != 0 && values != m.HeadSize {
		return m, errors.New("the model's keys and values differ in size (v_head_dim), and a cache has one head_size")
	}
	return m, nil
}

func (s hfConfig) kvHeads(heads int) (int, error) {
	switch {
	case s["multi_query"] == true && s["new_decoder_architecture"] != true:
		return 1, nil
	case s["multi_query_attention"] == true:
		return cmp.Or(s.number("multi_query_group_num"), 1), nil
	case s["num_key_value_heads"] != nil && s.number("num_key_value_heads") == 0:
		return 0, missing("num_key_value_heads")
	}
	return cmp.Or(s.number("num_key_value_heads", "num_kv_heads", "n_head_kv"), s.object("attn_config").number("kv_n_heads"), heads), nil
}

func (s hfConfig) headSize(heads int) (int, error) {
	if size := s.number("head_dim", "kv_channels"); size > 0 {
		return size, nil
	}
	// Gemma's files omit head_dim when it is the default, 256, which is not hidden_size / heads.
	if s["head_dim"] == nil && strings.HasPrefix(s.text("model_type"), "gemma") {
		return 256, nil
	}
	hidden := s.number("hidden_size", "n_embd", "d_model")
	if s["head_dim"] != nil || hidden == 0 || hidden%heads != 0 {
		return 0, missing("head_dim")
	}
	return hidden / heads, nil
}

func (s hfConfig) notes() (notes []string) {
	kinds, _ := s["layer_types"].([]any)
	hybrid := slices.ContainsFunc(kinds, func(kind any) bool {
		return kind == "linear_attention" || kind == "mamba" || kind == "conv"
	})
	if hybrid || s.number("attn_layer_period", "full_attention_interval") > 1 || s.text("hybrid_override_pattern") != "" {
		notes = append(notes, "some of this model's layers keep a state in place of keys and values, which kvhaul does not move")
	}
	if s.number("index_head_dim") > 0 {
		notes = append(notes, "this model's indexer has a cache of its own, which this config does not describe")
	}
	return notes
}

func missing(key string) error {
	return fmt.Errorf("%s is missing or is not a positive whole number: add it, or start from a preset and edit the result", key)
}

// number returns the first positive whole number that one of the keys has, or 0.
func (s hfConfig) number(keys ...string) int {
	for _, key := range keys {
		n, _ := s[key].(int)
		if f, ok := s[key].(float64); ok && f == float64(int32(f)) {
			n = int(f)
		}
		if n > 0 {
			return n
		}
	}
	return 0
}

func (s hfConfig) text(key string) string {
	text, _ := s[key].(string)
	return text
}

func (s hfConfig) object(key string) hfConfig {
	object, _ := s[key].(map[string]any)
	return object
}

// cachedID reads a model's ID off a path in Hugging Face's download cache.
func cachedID(path string) string {
	path, _ = filepath.Abs(path) // on failure the path is empty, and no ID is found
	for folder := range strings.SplitSeq(path, "/") {
		if id, ok := strings.CutPrefix(folder, "models--"); ok {
			return strings.Replace(id, "--", "/", 1)
		}
	}
	return ""
}

func folderName(path string) string {
	path, _ = filepath.Abs(path)
	return filepath.Base(filepath.Dir(path))
}
