package models

import (
	"fmt"
	"slices"
)

// groups reads every layer, and counts those of one name and shape as one group.
func (r *reader) groups() []Group {
	var all []Group
	add := func(groups ...Group) {
		for _, g := range groups {
			i := slices.IndexFunc(all, func(other Group) bool { other.Layers = 0; return other == g })
			if i < 0 {
				i, all = len(all), append(all, g)
			}
			all[i].Layers++
		}
	}
	layers := r.layerKinds()
	if r.SharesKV && r.has("num_kv_shared_layers") { // the last layers read the cache of earlier ones
		layers = layers[:len(layers)-r.within("num_kv_shared_layers", 0, len(layers))]
	}
	for i, k := range layers {
		var attends bool
		if r.layer, attends = r.overrides(i, k); attends && k.attention != "" {
			for range max(r.Attentions, 1) {
				add(r.attention(k)...)
			}
			if r.Index && r.indexes(i) {
				add(Group{Name: "index", KVHeads: 1, Vectors: 1, HeadSize: r.size("index_head_dim")})
			}
		}
		if k.state && r.State != "" {
			add(states[r.State](r)...)
		}
		if r.layer = nil; len(all) > maxGroups {
			r.fail("the layers have more than %d shapes", maxGroups)
			break
		}
	}

	seen := map[string]int{}
	for i, g := range all {
		if seen[g.Name]++; seen[g.Name] > 1 {
			all[i].Name = fmt.Sprintf("%s_%d", g.Name, seen[g.Name])
		}
	}
	return all
}

const maxGroups = 64

// attention returns what one attention keeps of each token.
func (r *reader) attention(k kind) []Group {
	g := Group{Name: k.attention, Window: r.window(k), KVHeads: 1, Vectors: 1}
	if r.on("kv_lora_rank") && r.value("use_mla") != false {
		g.HeadSize = r.size("kv_lora_rank") + r.within("qk_rope_head_dim", 0, maxSize)
		r.understand("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim") // the latent stands for them all
		return []Group{g}
	}
	g.KVHeads, g.HeadSize = r.kvHeads(), r.headSize()
	if r.on("v_head_dim") && r.size("v_head_dim") != g.HeadSize {
		values := g
		g.Name, values.Name, values.HeadSize = g.Name+"_k", g.Name+"_v", r.size("v_head_dim")
		return []Group{g, values}
	}
	g.Vectors = 2
	return []Group{g}
}

func (r *reader) kvHeads() int {
	r.understand("num_attention_heads", "num_key_value_heads", "multi_query_group_num", "new_decoder_architecture")
	switch {
	case r.on("multi_query") && !r.on("new_decoder_architecture"), r.value("attn_config.attn_type") == "multiquery_attention":
		return 1
	case r.on("multi_query_attention"):
		return r.size("multi_query_group_num")
	case r.has("num_key_value_heads") || r.unknown:
		return r.size("num_key_value_heads")
	}
	return r.size("num_attention_heads")
}

func (r *reader) headSize() int {
	if r.has("head_dim") || r.unknown {
		return r.size("head_dim")
	}
	return r.quotient("head_dim", r.size("hidden_size"), r.size("num_attention_heads"))
}

// indexes reports whether layer i has index keys of its own, or uses an earlier layer's choice of tokens.
func (r *reader) indexes(i int) bool {
	r.understand("index_topk_freq", "index_skip_topk_offset")
	if r.has("indexer_types") {
		word := r.entry("indexer_types", i)
		if word != "full" && word != "shared" {
			r.fail(`indexer_types has an entry other than "full" and "shared"`)
		}
		return word == "full"
	}
	return max(i-r.within("index_skip_topk_offset", 0, maxLayers)+1, 0)%r.size("index_topk_freq") == 0
}

// states give the parts of one layer's state. A part's heads are what tensor-parallel ranks divide.
// A convolution keeps one input fewer than its kernel is wide.
var states = map[string]func(r *reader) []Group{
	"short_conv": func(r *reader) []Group {
		r.understand("conv_dim")
		return []Group{part("conv", r.size("hidden_size"), r.past("conv_L_cache"))}
	},
	"mamba": func(r *reader) []Group {
		channels := r.size("mamba_expand") * r.size("hidden_size")
		return []Group{part("conv", channels, r.past("mamba_d_conv")), r.recurrence(channels, r.size("mamba_d_state"))}
	},
	"mamba2": func(r *reader) []Group {
		heads, groups, state, past := r.size("mamba_n_heads"), r.size("mamba_n_groups"), r.size("mamba_d_state"), r.past("mamba_d_conv")
		r.understand("mamba_d_ssm", "mamba_expand")
		var size int
		switch {
		case r.has("mamba_d_head") && r.value("mamba_d_head") != "auto":
			size = r.size("mamba_d_head")
		case r.has("mamba_d_ssm"):
			size = r.quotient("mamba_d_head", r.size("mamba_d_ssm"), heads)
		default:
			size = r.quotient("mamba_d_head", r.size("mamba_expand")*r.size("hidden_size"), heads)
		}
		return []Group{part("conv_x", heads, size*past), part("conv_b", groups, state*past), part("conv_c", groups, state*past), r.recurrence(heads, size*state)}
	},
	"gated_delta": func(r *reader) []Group {
		return r.delta(r.size("linear_num_key_heads"), r.size("linear_key_head_dim"), r.size("linear_num_value_heads"), r.size("linear_value_head_dim"))
	},
	"kda": func(r *reader) []Group {
		heads, size := r.size("linear_num_heads"), r.size("linear_head_dim")
		return r.delta(heads, size, heads, size)
	},
	"lightning": func(r *reader) []Group {
		return []Group{r.recurrence(r.size("num_attention_heads"), r.headSize()*r.headSize())}
	},
}

func (r *reader) delta(keyHeads, keySize, valueHeads, valueSize int) []Group {
	past := r.past("linear_conv_kernel_dim")
	return []Group{
		part("conv_q", keyHeads, keySize*past), part("conv_k", keyHeads, keySize*past), part("conv_v", valueHeads, valueSize*past),
		r.recurrence(valueHeads, valueSize*keySize),
	}
}

func (r *reader) past(kernel string) int { return r.within(kernel, 2, maxSize) - 1 }

func (r *reader) recurrence(heads, size int) Group {
	g := part("state", heads, size)
	if dtype := r.value("mamba_ssm_cache_dtype"); dtype != "auto" && dtype != nil {
		g.DType = fmt.Sprint(dtype) // the config's check refuses a wrong one
	}
	return g
}

func part(name string, heads, size int) Group {
	return Group{Name: name, State: true, KVHeads: heads, Vectors: 1, HeadSize: size}
}
