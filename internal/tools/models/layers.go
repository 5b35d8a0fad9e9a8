package models

import (
	"math"
	"slices"
	"strconv"
	"strings"
)

const maxLayers = 4096

// A kind says what a layer keeps: the tokens of an attention, a state, both or neither.
type kind struct {
	attention string // the name of its group
	state     bool
}

var (
	full      = kind{attention: "full"}
	sliding   = kind{attention: "sliding"}
	chunked   = kind{attention: "chunked"}
	recurrent = kind{state: true}
	hybrid    = kind{attention: "full", state: true}
)

// kinds has the words of layer_types, and the letters of Nemotron-H's pattern.
var kinds = map[string]kind{
	"full_attention": full, "attention": full, "indexed_attention": full, "deepseek_sparse_attention": full, "*": full,
	"sliding_attention": sliding,
	"chunked_attention": chunked,
	"linear_attention":  recurrent, "mamba": recurrent, "conv": recurrent, "M": recurrent,
	"hybrid": hybrid,
	"mlp":    {}, "moe": {}, "-": {}, "E": {},
}

// placements give the kind of layer i of a file that has no layer_types. Each is named for the key
// that it reads, if it reads one.
var placements = map[string]func(r *reader, key string, i int) kind{
	"":          func(*reader, string, int) kind { return full },
	"recurrent": func(*reader, string, int) kind { return recurrent },
	"hybrid":    func(*reader, string, int) kind { return hybrid },

	"sliding_window_pattern":     everyNth(sliding),
	"global_attn_every_n_layers": everyNth(sliding),
	"full_attention_interval":    everyNth(recurrent),

	"attn_layer_indices":   func(r *reader, key string, i int) kind { return fullIf(r.lists(key, i), recurrent) },
	"full_attn_idxs":       func(r *reader, key string, i int) kind { return fullIf(!r.has(key) || r.lists(key, i), recurrent) },
	"attn_type_list":       func(r *reader, key string, i int) kind { return fullIf(isSet(r.entry(key, i)), recurrent) },
	"hybrid_layer_pattern": func(r *reader, key string, i int) kind { return fullIf(!isSet(r.entry(key, i)), sliding) },
	"attn_layer_period": func(r *reader, key string, i int) kind {
		return fullIf(i%r.size(key) == r.within("attn_layer_offset", 0, maxLayers), recurrent)
	},
	"linear_attn_config": func(r *reader, key string, i int) kind { // which counts from 1
		attends := r.lists(key+".full_attn_layers", i+1)
		if attends == r.lists(key+".kda_layers", i+1) {
			r.fail("%s does not list each layer once, in full_attn_layers or kda_layers", key)
		}
		return fullIf(attends, recurrent)
	},
	"max_window_layers": func(r *reader, key string, i int) kind {
		return fullIf(!r.on("use_sliding_window") || i < r.within(key, 0, maxLayers), sliding)
	},
	"no_rope_layers": func(r *reader, key string, i int) kind { // in which 1 means that the layer has RoPE
		rope := (i+1)%r.size("no_rope_layer_interval") != 0
		if r.on(key) {
			rope = isSet(r.entry(key, i))
		}
		return fullIf(!rope || !r.has("attention_chunk_size"), chunked)
	},
}

func everyNth(others kind) func(*reader, string, int) kind {
	return func(r *reader, key string, i int) kind { return fullIf((i+1)%r.size(key) == 0, others) }
}

func fullIf(condition bool, otherwise kind) kind {
	if condition {
		return full
	}
	return otherwise
}

// layerKinds returns the kind of each layer.
func (r *reader) layerKinds() (all []kind) {
	r.asked[r.Placement] = true // layer_types overrides it
	if !r.has("layer_types") {
		for i := range r.within("num_hidden_layers", 1, maxLayers) {
			all = append(all, placements[r.Placement](r, r.Placement, i))
		}
		return all
	}

	var words []string
	if pattern, ok := r.value("layer_types").(string); ok {
		words = strings.SplitN(pattern, "", maxLayers+1)
	} else {
		for _, word := range r.list("layer_types") {
			words = append(words, text(word))
		}
	}
	key := r.spelling("layer_types")
	n := min(len(words), maxLayers)
	if r.has("num_hidden_layers") {
		n = r.within("num_hidden_layers", 1, maxLayers)
	}
	// Some files list their draft layers too.
	if drafts, _ := whole(r.value("num_nextn_predict_layers")); len(words) < n || len(words) != n && len(words) != n+drafts {
		r.fail("%s has %d entries for %d layers", key, len(words), n)
		return nil
	}
	for _, word := range words[:n] {
		k, ok := kinds[word]
		if !ok || k.state && r.State == "" || word == "indexed_attention" && !r.Index {
			r.fail("init does not understand this model's %.40q layers in %s", word, key)
		}
		all = append(all, k)
	}
	return all
}

// spelling returns the name that the file has for a key.
func (r *reader) spelling(key string) string {
	if i := slices.IndexFunc(spellings[key], func(name string) bool { return r.file[name] != nil }); i >= 0 && r.file[key] == nil {
		return spellings[key][i]
	}
	return key
}

// overrides returns the values that layer i has in place of the model's, and whether it keeps tokens.
func (r *reader) overrides(i int, k kind) (_ object, attends bool) {
	if r.Blocks {
		block, _ := r.entry("block_configs", i).(object)
		attention, _ := block["attention"].(object)
		if isSet(attention["no_op"]) || isSet(attention["replace_with_linear"]) {
			return nil, false
		}
		r.layer = attention
		r.refuse(unread(attention, signs, "n_heads_in_group"), " in block_configs")
		return object{"num_key_value_heads": r.quotient("num_key_value_heads", r.size("num_attention_heads"), r.size("n_heads_in_group"))}, true
	}

	own := object{}
	if r.has("per_layer_config") {
		all, ok := r.value("per_layer_config").(object)
		if !ok || len(all) > maxLayers {
			r.fail("per_layer_config is not an object with an entry for some layers")
			return nil, true
		}
		for number, values := range all {
			if n, err := strconv.Atoi(number); err != nil {
				r.fail("per_layer_config has an entry that is not a layer's number")
			} else if n == i {
				own, _ = values.(object)
			}
		}
		r.refuse(unread(own, hints, "head_dim", "num_attention_heads", "num_key_value_heads", "sliding_window"), " in per_layer_config")
		return own, true
	}
	for key, from := range r.Overrides[k.attention] {
		// Gemma 4's full layers have heads of their own only where K and V share a projection.
		if r.has(from) && (from != "num_global_key_value_heads" || r.on("attention_k_eq_v")) {
			own[key] = r.size(from)
		}
	}
	return own, true
}

// window returns the most tokens that a layer of that kind looks back on, or 0 for all.
func (r *reader) window(k kind) int {
	switch k {
	case sliding:
		return r.within("sliding_window", 1, math.MaxInt32)
	case chunked:
		return r.within("attention_chunk_size", 1, math.MaxInt32)
	}
	return 0
}
