package config

import (
	"fmt"
	"reflect"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/kvhaul/kvhaul/internal/text/document"
)

// maxValues bounds the work on a small file whose aliases multiply.
const maxValues = 100_000

// A decoder fills a struct from a YAML tree, and goes on after an error.
//
// The struct starts with its defaults, so the decoder can see which fields have one. For those it rejects a 0 or
// an empty list, because the default would later replace that without a word. The entries of a list start without
// defaults, so their fields that must not be 0 are tagged zero:"refused".
type decoder struct {
	defaults reflect.Value // the config of an empty file
	problems []Problem
	lines    map[string]int  // by key
	rejected map[string]bool // the keys whose values could not be decoded
	values   int             // how many have been visited
}

// resolve follows an alias. It returns nil for a value that was left empty, and so takes its default.
func (d *decoder) resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	if d.values++; d.values > maxValues || document.IsNull(n) {
		return nil
	}
	return n
}

func (d *decoder) value(key string, n *yaml.Node, into reflect.Value) {
	if n = d.resolve(n); n == nil {
		return
	}
	switch into.Kind() {
	case reflect.Struct:
		d.section(key, n, into)
	case reflect.Slice:
		d.list(key, n, into)
	case reflect.Map:
		into.Set(reflect.ValueOf(d.stringMap(key, n)))
	default:
		d.scalar(key, n, into)
	}
}

func (d *decoder) section(key string, n *yaml.Node, into reflect.Value) {
	fields := fieldsByKey(into.Type())
	if name, ok := fields["name"]; ok && n.Kind == yaml.ScalarNode { // tcp is short for {name: tcp}
		into.FieldByIndex(name.Index).SetString(n.Value)
		return
	}
	for _, e := range d.entries(key, n) {
		inner := child(key, e.key.Value)
		if field, ok := fields[e.key.Value]; ok {
			d.lines[inner] = e.key.Line
			value := into.FieldByIndex(field.Index)
			if field.Tag.Get("zero") == "refused" && !document.IsNull(e.value) {
				value.SetInt(1)
			}
			if key == "" && value.Kind() == reflect.Slice && d.defaults.FieldByIndex(field.Index).IsZero() {
				// The value comes from the file under this overlay, and is no default. So an empty list may
				// replace it.
				value.SetZero()
			}
			d.value(inner, e.value, value)
		} else {
			d.add(e.key.Line, inner, "is not a known key: "+suggestKey(e.key.Value, into.Type(), d.defaults.Type()))
		}
	}
}

func (d *decoder) list(key string, n *yaml.Node, into reflect.Value) {
	switch {
	case n.Kind != yaml.SequenceNode:
		d.reject(key, n, "is %s, and must be a list, written [a, b] or with a dash before each entry", describe(n))
		return
	case len(n.Content) == 0 && into.Len() > 0:
		d.reject(key, n, "is an empty list: give it entries, or leave it out for the default")
		return
	}
	into.SetZero()
	// Keep an empty list of numbers apart from a missing one: for layer_range, nil means all layers.
	if len(n.Content) == 0 && into.Type().Elem().Kind() == reflect.Int {
		into.Set(reflect.ValueOf([]int{}))
	}
	for i, item := range n.Content {
		if d.values > maxValues {
			return
		}
		inner := fmt.Sprintf("%s[%d]", key, i)
		d.lines[inner] = item.Line
		into.Set(reflect.Append(into, reflect.Zero(into.Type().Elem())))
		d.value(inner, item, into.Index(i))
	}
}

type entry struct{ key, value *yaml.Node }

// entries returns a map's own entries, then those that it merges in with "<<" and does not override.
func (d *decoder) entries(key string, n *yaml.Node) (all []entry) {
	seen := map[string]bool{}
	for maps := []*yaml.Node{n}; len(maps) > 0; maps = maps[1:] {
		m := d.resolve(maps[0])
		if m == nil {
			continue
		}
		if m.Kind != yaml.MappingNode {
			d.reject(key, m, "is %s, and must be a map of keys to values, each written `key: value`", describe(m))
			continue
		}
		d.values += len(m.Content)
		lines := map[string]int{}
		for pair := range slices.Chunk(m.Content, 2) {
			name, value := pair[0], pair[1]
			switch first, repeated := lines[name.Value]; {
			case name.Kind != yaml.ScalarNode:
				d.reject(key, name, "has a key that is not a word")
			case name.Tag == "!!merge" && value.Kind == yaml.SequenceNode:
				d.values += len(value.Content)
				maps = append(maps, value.Content...)
			case name.Tag == "!!merge":
				maps = append(maps, value)
			case repeated:
				d.reject(child(key, name.Value), name, "is given again, after line %d", first)
			case !seen[name.Value]:
				all = append(all, entry{name, value})
			}
			lines[name.Value], seen[name.Value] = name.Line, true
		}
	}
	return all
}
