package models

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// FromHuggingFace reads a model's config.json, given the file or its folder. It fails, naming the
// keys, unless it understands the whole cache. The notes say what the file alone cannot settle.
// DType is empty if the file names none.
func FromHuggingFace(path string) (m Model, notes []string, err error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "config.json")
	}
	top, err := readObject(path)
	if err == nil {
		m, notes, err = describe(top)
	}
	if err != nil {
		return Model{}, nil, fmt.Errorf("%s: %w", path, err)
	}
	m.ID = cmp.Or(cachedID(path), text(top["_name_or_path"]), folderName(path))
	return m, notes, nil
}

func describe(top object) (m Model, notes []string, err error) {
	nest := languageModel(top)
	name, f := familyOf(nest)
	r := &reader{family: f, file: nest[len(nest)-1], asked: map[string]bool{}}
	for _, o := range nest {
		m.DType = cmp.Or(text(o["dtype"]), text(o["torch_dtype"]), m.DType)
		if isSet(o["is_encoder_decoder"]) {
			r.Refusal = `"is_encoder_decoder" is set, and init does not describe a cache of cross-attention`
		}
	}
	if r.Refusal != "" {
		return m, nil, errors.New(r.Refusal)
	}
	for _, key := range f.Needs {
		if !r.has(key) {
			r.missing(key)
		}
	}
	groups := r.groups()
	r.refuseUnread()
	if len(groups) == 0 && len(r.problems) == 0 {
		r.fail("no layer keeps a cache")
	}
	if len(r.problems) > 0 {
		if f.unknown {
			r.problems[0] = fmt.Sprintf("init does not know the family %.60q, so it assumes no default: %s", name, r.problems[0])
		}
		return m, nil, fmt.Errorf("%s. Correct a copy of the file, or start from a preset and edit the result", strings.Join(r.problems, "; "))
	}

	if g := groups[0]; len(groups) == 1 && !g.State {
		m.Layers, m.KVHeads, m.HeadSize, m.MLA = g.Layers, g.KVHeads, g.HeadSize, g.Vectors == 1
	} else {
		m.Groups = groups
	}
	return m, r.notes(name, top), nil
}

// languageModel returns the objects from top down to the part of a multimodal model that has the cache.
func languageModel(top object) []object {
	for _, key := range []string{"text_config", "llm_config", "language_config", "thinker_config"} {
		if inner, ok := top[key].(object); ok {
			return append([]object{top}, languageModel(inner)...)
		}
	}
	return []object{top}
}

func (r *reader) notes(name string, top object) (notes []string) {
	if r.unknown {
		notes = append(notes, fmt.Sprintf("init does not know the family %.60q, and found no sign of an unusual cache in its keys", name))
	}
	if r.Note != "" {
		notes = append(notes, r.Note)
	}
	if r.Index {
		notes = append(notes, "the index keys are written unquantized; an engine may keep them as bytes with a scale")
	}
	if slices.ContainsFunc([]string{"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"}, r.on) {
		notes = append(notes, "the model's draft layers are left out; they have a cache only with speculative decoding")
	}
	quantization, _ := top["quantization_config"].(object)
	if isSet(quantization["kv_cache_scheme"]) || isSet(quantization["kv_cache_quant_algo"]) {
		notes = append(notes, "quantization_config describes a quantized cache: if the engine keeps one, give its type with --dtype")
	}
	return notes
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
