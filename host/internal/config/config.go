// Package config reads a config file into a struct, and reports every problem with its line and key.
//
// No key is declared here: the keys are the yaml tags of host.Config, in host/config.go.
//
// The YAML library parses the file, but its struct decoder is not used. That decoder's errors name
// Go types instead of keys, and it types a value by its spelling: it reads 010 as 8 and 1.5 as 1.
package config

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kvhaul/kvhaul/internal/text/document"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A Problem is one thing wrong with a config. Line is 0 if no one line is at fault.
type Problem struct {
	Line         int
	Key, Message string
}

// Load reads the YAML or JSON file at path on top of base, applies withDefaults and runs check on the result. It
// returns the problems of both reading and checking, in the order of the file. The file may not set the keys
// listed in fixed.
func Load[C any](path string, base C, withDefaults func(C) C, check func(C) []Problem, fixed ...string) (C, []Problem) {
	var zero C
	root, err := document.Read(path)
	if err != nil {
		return zero, []Problem{{Line: err.Line, Message: err.Message}}
	}
	if root.Kind != yaml.MappingNode {
		// The value is not shown: a file given here by mistake may hold the secret.
		return zero, []Problem{{Line: root.Line, Message: "this is not a config, which has lines of `key: value`"}}
	}

	c := withDefaults(base)
	d := &decoder{defaults: reflect.ValueOf(withDefaults(zero)), lines: map[string]int{"": root.Line}, rejected: map[string]bool{}}
	d.value("", root, reflect.ValueOf(&c).Elem())
	if d.values > maxValues {
		return zero, []Problem{{Message: fmt.Sprintf("has more than %d values", maxValues)}}
	}
	for _, key := range fixed {
		if line, given := d.lines[key]; given {
			d.add(line, key, "cannot be in an overlay_file, which is for what a reload can change")
			d.rejected[key] = true
		}
	}
	c = withDefaults(c)
	for _, p := range check(c) {
		d.addChecked(p)
	}
	if len(d.problems) == 0 {
		return c, nil
	}
	slices.SortStableFunc(d.problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	return zero, d.problems
}

// add records a problem, escaped for a terminal because it quotes the file.
func (d *decoder) add(line int, key, message string) {
	d.problems = append(d.problems, Problem{line, safelog.Text(key), safelog.Text(message)})
}

// reject records that the value of key cannot be decoded.
func (d *decoder) reject(key string, n *yaml.Node, format string, args ...any) {
	d.add(n.Line, key, fmt.Sprintf(format, args...))
	d.rejected[key] = true
}

// addChecked records a problem that check found, at the line of its key or else of the nearest
// enclosing key. It drops one under a rejected key, whose mistake is already reported.
func (d *decoder) addChecked(p Problem) {
	for key := p.Key; !d.rejected[key]; key = parent(key) {
		p.Line = cmp.Or(p.Line, d.lines[key])
		if key == "" {
			d.add(p.Line, p.Key, p.Message)
			return
		}
	}
}

// parent shortens a[1].b to a[1], that to a, and that to "".
func parent(key string) string { return key[:max(strings.LastIndexAny(key, ".["), 0)] }

func child(key, name string) string {
	if key == "" {
		return name
	}
	return key + "." + name
}
