package models

import (
	"fmt"
	"slices"
	"strings"
)

// maxSize bounds a size from a file, so that a product of three cannot overflow.
const maxSize = 1 << 20

// An object is one object of a config.json.
type object = map[string]any

// spellings are the other names that families have for a key. A dot looks inside an object.
var spellings = map[string][]string{
	"num_hidden_layers":      {"num_layers", "n_layer", "n_layers"},
	"num_attention_heads":    {"n_head", "n_heads"},
	"num_key_value_heads":    {"num_kv_heads", "n_head_kv", "attn_config.kv_n_heads", "num_attention_groups"},
	"hidden_size":            {"n_embd", "n_embed", "d_model"},
	"head_dim":               {"attention_head_dim", "kv_channels"},
	"layer_types":            {"layers_block_type", "hybrid_override_pattern"},
	"mamba_n_heads":          {"mamba_num_heads", "n_mamba_heads", "num_heads"},
	"mamba_d_head":           {"mamba_head_dim", "mamba_headdim"},
	"mamba_n_groups":         {"mamba_ngroups", "n_groups"},
	"mamba_d_state":          {"ssm_state_size", "state_size"},
	"mamba_d_conv":           {"conv_kernel"},
	"mamba_expand":           {"expand"},
	"mamba_ssm_cache_dtype":  {"mamba_ssm_dtype"},
	"linear_num_heads":       {"linear_attn_config.num_heads"},
	"linear_head_dim":        {"linear_attn_config.head_dim"},
	"linear_conv_kernel_dim": {"linear_attn_config.short_conv_kernel_size", "short_conv_kernel_size"},
}

// A reader looks up the keys of a language model. It remembers which were asked for, since the
// others are those that it does not understand, and it collects problems in place of returning them.
type reader struct {
	family
	file     object
	layer    object // what the layer being read has in place of the file's values
	asked    map[string]bool
	problems []string
}

// value returns a key's value, or nil. A null in the file overrides the family's default.
func (r *reader) value(key string) any {
	names := append([]string{key}, spellings[key]...)
	for _, name := range names {
		outer, _, _ := strings.Cut(name, ".")
		r.asked[outer] = true
	}
	for _, source := range []object{r.layer, r.file, r.Defaults} {
		stated := false
		for _, name := range names {
			v, ok := find(source, name)
			if v != nil {
				return v
			}
			stated = stated || ok
		}
		if stated {
			break
		}
	}
	return nil
}

func find(o object, name string) (any, bool) {
	if outer, inner, nested := strings.Cut(name, "."); nested {
		o, _ = o[outer].(object)
		name = inner
	}
	v, ok := o[name]
	return v, ok
}

func (r *reader) has(key string) bool { return r.value(key) != nil }
func (r *reader) on(key string) bool  { return isSet(r.value(key)) }

// isSet is Python's truth of a value.
func isSet(v any) bool {
	switch v := v.(type) {
	case []any:
		return len(v) > 0
	case object:
		return len(v) > 0
	}
	n, isNumber := whole(v)
	return v != nil && v != false && v != "" && (!isNumber || n != 0)
}

func whole(v any) (int, bool) {
	if f, ok := v.(float64); ok {
		return int(f), f == float64(int32(f))
	}
	n, ok := v.(int)
	return n, ok
}

// size returns a positive number. After a problem it is 1, so that the reading can go on.
func (r *reader) size(key string) int { return r.within(key, 1, maxSize) }

func (r *reader) within(key string, least, most int) int {
	n, ok := whole(r.value(key))
	switch {
	case !r.has(key):
		r.missing(key)
	case !ok || n < least || n > most:
		r.fail("%s is not a whole number from %d to %d", key, least, most)
	default:
		return n
	}
	return least
}

// quotient stands in for a key that the file may leave out if a divides by b.
func (r *reader) quotient(key string, a, b int) int {
	if a%b != 0 && len(r.problems) == 0 {
		r.missing(key)
	}
	return max(a/b, 1)
}

func (r *reader) list(key string) []any {
	list, ok := r.value(key).([]any)
	if !ok && r.has(key) {
		r.fail("%s is not a list", key)
	}
	return list
}

// entry returns a layer's entry of a list that has one for each layer.
func (r *reader) entry(key string, layer int) any {
	list := r.list(key)
	if layer >= len(list) {
		r.fail("%s does not have an entry for each layer", key)
		return nil
	}
	return list[layer]
}

// lists reports whether a list of layer numbers has that one.
func (r *reader) lists(key string, layer int) bool {
	list := r.list(key)
	if len(list) > maxLayers {
		r.fail("%s lists more than %d layers", key, maxLayers)
		return false
	}
	return slices.ContainsFunc(list, func(v any) bool {
		n, ok := whole(v)
		if !ok {
			r.fail("%s is not a list of layer numbers", key)
		}
		return n == layer
	})
}

func (r *reader) missing(key string) { r.fail("%s is missing", key) }

func (r *reader) fail(format string, args ...any) {
	const most = 8
	if problem := fmt.Sprintf(format, args...); len(r.problems) < most && !slices.Contains(r.problems, problem) {
		r.problems = append(r.problems, problem)
	}
}

func text(v any) string {
	s, _ := v.(string)
	return s
}
