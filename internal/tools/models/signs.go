package models

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A key that is set, and that the reader never asked for, may describe a cache that it has missed.
// Such keys are judged by their names.
var (
	// signs stop the reading of any family.
	signs = regexp.MustCompile(`(?i)mamba|ssm|rwkv|lru|recurr|conv(_|\d|$)|state_|_state$|linear_|kda|hybrid|` +
		`index|compress|sparse_att|(^|_)(kv|cla|swa)(_|$)|key_value|head_dim|head_size|shared_layer|` +
		`cross_att|encoder_decoder|layer_types|block_(types|configs)|attn_layer|attention_layers|` +
		`loop|ut_steps|cycles|sink_tokens|window_length|sliding_window_|use_sliding|global_`)
	// hints stop that of a family that is not in the table as well.
	hints = regexp.MustCompile(signs.String() + `|att(n|ention)|head|layer|block|window|sliding|chunk|local|pattern|` +
		`interval|period|every|cache|shar|mem|latent|lora|mla|query|sparse|ngram|codebook|coder|causal|depth|stream|slot`)
	// harmless keys match those by chance, or set how a layer computes and not what it keeps.
	harmless = regexp.MustCompile(`(?i)bias|drop|norm|_eps|scal|rope|rotary|softcap|multiplier|factor|init|_act$|activation|loss|` +
		`expert|moe|mlp|ffn|intermediate|router|dense_(replace|layers|blocks)|token_(id|index)|image|video|vision|visual|audio|^mm_|quantiz|mtp|nextn|^_|impl|kernels$|flash|` +
		`^(use_cache|max_window_layers|decoder_sparse_step|is_decoder|q_lora_rank|qk_(nope_)?head_dim|attn_output_gate|no_repeat_ngram_size|for_llm_compressor)$`)
)

// understand marks keys that do not change what has been read.
func (r *reader) understand(keys ...string) {
	for _, key := range keys {
		r.value(key)
	}
}

// refuseUnread must come after the reading.
func (r *reader) refuseUnread() {
	suspect := signs
	if r.unknown {
		suspect = hints
	}
	if r.file["use_sliding_window"] == false {
		r.understand("sliding_window")
	}
	r.understand(r.Ignores...)
	// A family's files describe both of its kinds of layer, even where a model has only one.
	trial := *r
	trial.problems = nil
	if trial.attention(full); r.State != "" {
		states[r.State](&trial)
	}
	r.refuse(slices.DeleteFunc(unread(r.file, suspect), func(key string) bool { return r.asked[key] }), "")
}

func unread(o object, suspect *regexp.Regexp, read ...string) (keys []string) {
	for key, v := range o {
		if isSet(v) && !slices.Contains(read, key) && suspect.MatchString(key) && !harmless.MatchString(key) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

func (r *reader) refuse(keys []string, where string) {
	const most = 20
	if len(keys) > 0 {
		names := fmt.Sprintf("%.60q", keys[:min(len(keys), most)])
		r.fail("init does not understand %s%s", strings.ReplaceAll(names[1:len(names)-1], `" "`, `", "`), where)
	}
}
