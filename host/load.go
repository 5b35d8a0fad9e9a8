package host

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kvhaul/kvhaul/internal/text/document"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
	"github.com/kvhaul/kvhaul/internal/text/spelling"
)

// maxValues bounds the work on a small file whose aliases multiply.
const maxValues = 100_000

// LoadConfig reads a YAML or JSON file and returns its config with the defaults filled in.
// The error joins a [*ConfigError] for everything that is wrong, in the order of the file.
func LoadConfig(path string) (Config, error) {
	root, err := document.Read(path)
	if err != nil {
		return Config{}, &ConfigError{File: path, Line: err.Line, Message: err.Message}
	}
	return loadTree(path, root)
}

func loadTree(path string, root *yaml.Node) (Config, error) {
	if root.Kind != yaml.MappingNode {
		// The value is not shown: a file given here by mistake may be the secret's.
		return Config{}, &ConfigError{File: path, Line: root.Line, Message: "this is not a config, which has lines of `key: value`"}
	}
	var c Config
	l := &loader{lines: map[string]int{"": root.Line}, refused: map[string]bool{}}
	l.value("", root, reflect.ValueOf(&c).Elem())
	if l.values > maxValues {
		return Config{}, &ConfigError{File: path, Message: fmt.Sprintf("has more than %d values", maxValues)}
	}

	c = c.withDefaults()
	for _, p := range c.check() {
		l.place(p, c)
	}
	if len(l.problems) == 0 {
		return c, nil
	}
	for _, p := range l.problems {
		p.File, p.Key, p.Message = path, safelog.Text(p.Key), safelog.Text(p.Message)
	}
	slices.SortStableFunc(l.problems, func(a, b *ConfigError) int { return cmp.Compare(a.Line, b.Line) })
	return Config{}, l.problems.err()
}

// A loader fills a Config from a tree. Unlike the YAML package's decoder it goes on after an
// error, and knows each value's key.
type loader struct {
	problems problems
	lines    map[string]int  // by key
	refused  map[string]bool // the keys whose values could not be read
	values   int
}

func (l *loader) refuse(key string, n *yaml.Node, format string, args ...any) {
	l.problems = append(l.problems, &ConfigError{Line: n.Line, Key: key, Message: fmt.Sprintf(format, args...)})
	l.refused[key] = true
}

// place adds a problem with the finished config, at the line of its key or of the section that
// lacks the key. One that merely follows from a value that could not be read is left out.
func (l *loader) place(p *ConfigError, c Config) {
	for key := p.Key; ; key = key[:max(strings.LastIndexAny(key, ".["), 0)] {
		if l.refused[key] {
			return
		}
		p.Line = cmp.Or(p.Line, l.lines[key])
		if key == "" {
			break
		}
	}
	if p.Key == "cache.dtype" {
		_, choices, _ := strings.Cut(p.Message, "one of ")
		if nearest := spelling.Nearest(c.Cache.DType, strings.Split(choices, ", ")); nearest != "" {
			p.Message += ": did you mean " + nearest + "?"
		}
	}
	l.problems = append(l.problems, p)
}

// resolve follows an alias. It returns nil for a value that was left empty, and so takes its default.
func (l *loader) resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	if l.values++; l.values > maxValues || document.IsNull(n) {
		return nil
	}
	return n
}

func (l *loader) value(key string, n *yaml.Node, into reflect.Value) {
	if n = l.resolve(n); n == nil {
		return
	}
	switch transport, isTransport := into.Addr().Interface().(*Transport); {
	case isTransport && n.Kind == yaml.ScalarNode:
		transport.Name = n.Value
	case into.Kind() == reflect.Struct:
		l.section(key, n, into)
	case into.Kind() == reflect.Slice:
		l.list(key, n, into)
	case into.Kind() == reflect.Map:
		into.Set(reflect.ValueOf(l.settings(key, n)))
	default:
		l.scalar(key, n, into)
	}
}

func (l *loader) section(key string, n *yaml.Node, into reflect.Value) {
	keys := keysOf(into.Type())
	for _, e := range l.entries(key, n) {
		inner := join(key, e.key.Value)
		if field, ok := keys[e.key.Value]; ok {
			l.lines[inner] = e.key.Line
			l.value(inner, e.value, into.FieldByIndex(field.Index))
		} else {
			l.problems = append(l.problems, &ConfigError{
				Line: e.key.Line, Key: inner, Message: "is not a known key: " + suggestKey(e.key.Value, into.Type()),
			})
		}
	}
}

func (l *loader) list(key string, n *yaml.Node, into reflect.Value) {
	switch {
	case n.Kind != yaml.SequenceNode:
		l.refuse(key, n, "is %s, and must be a list, written [a, b] or with a dash before each entry", describe(n))
		return
	case len(n.Content) == 0 && key != "allowed_networks":
		l.refuse(key, n, "is an empty list: give it entries, or leave it out for the default")
		return
	}
	for i, item := range n.Content {
		if l.values > maxValues {
			return
		}
		inner := fmt.Sprintf("%s[%d]", key, i)
		l.lines[inner] = item.Line
		into.Set(reflect.Append(into, reflect.Zero(into.Type().Elem())))
		l.value(inner, item, into.Index(i))
	}
}

type entry struct{ key, value *yaml.Node }

// entries returns what a map holds, followed by whatever else it takes from others with "<<".
func (l *loader) entries(key string, n *yaml.Node) (all []entry) {
	taken := map[string]bool{}
	for maps := []*yaml.Node{n}; len(maps) > 0; maps = maps[1:] {
		m := l.resolve(maps[0])
		if m == nil {
			continue
		}
		if m.Kind != yaml.MappingNode {
			l.refuse(key, m, "is %s, and must be a map of keys to values, each written `key: value`", describe(m))
			continue
		}
		l.values += len(m.Content)
		lines := map[string]int{}
		for pair := range slices.Chunk(m.Content, 2) {
			name, value := pair[0], pair[1]
			switch first, repeated := lines[name.Value]; {
			case name.Kind != yaml.ScalarNode:
				l.refuse(key, name, "has a key that is not a word")
			case name.Tag == "!!merge" && value.Kind == yaml.SequenceNode:
				l.values += len(value.Content)
				maps = append(maps, value.Content...)
			case name.Tag == "!!merge":
				maps = append(maps, value)
			case repeated:
				l.refuse(join(key, name.Value), name, "is given again, after line %d", first)
			case !taken[name.Value]:
				all = append(all, entry{name, value})
			}
			lines[name.Value], taken[name.Value] = name.Line, true
		}
	}
	return all
}

func join(section, key string) string {
	if section == "" {
		return key
	}
	return section + "." + key
}
