package config

import (
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/text/spelling"
)

// fieldsByKey returns a struct's fields by their yaml tags.
func fieldsByKey(section reflect.Type) map[string]reflect.StructField {
	keys := map[string]reflect.StructField{}
	for field := range section.Fields() {
		if key, _, _ := strings.Cut(field.Tag.Get("yaml"), ","); key != "" && key != "-" {
			keys[key] = field
		}
	}
	return keys
}

// suggestKey says what may have been meant by a key that section does not have.
func suggestKey(typed string, section, root reflect.Type) string {
	if typed == "secret" {
		return "name a file that holds it in secret_file, or set " + launch.SecretVariable
	}
	if typed == "mla" && fieldsByKey(section)["vectors"].Name != "" {
		return "a group with one latent vector has vectors: 1"
	}
	top := fieldsByKey(root)
	if _, ok := top[typed]; ok {
		return "it belongs at the top level"
	}
	for _, name := range slices.Sorted(maps.Keys(top)) {
		other := top[name].Type
		if other.Kind() == reflect.Slice {
			other = other.Elem()
		}
		if other.Kind() == reflect.Struct && fieldsByKey(other)[typed].Name != "" {
			return "it belongs under " + name
		}
	}
	valid := slices.Sorted(maps.Keys(fieldsByKey(section)))
	if nearest := spelling.Nearest(typed, valid); nearest != "" {
		return "did you mean " + nearest + "?"
	}
	return "the keys here are " + strings.Join(valid, ", ")
}
