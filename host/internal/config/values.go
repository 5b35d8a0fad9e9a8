package config

import (
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

var (
	// wholeNumber leaves out 1.000 and 1,000, which mean different things in different countries.
	wholeNumber = regexp.MustCompile(`^([+-]?\d+(?:_\d+)*)(?:\.0)?$`)
	bareNumber  = regexp.MustCompile(`^\d+(\.\d+)?$`)

	booleans = map[string]bool{"true": true, "yes": true, "on": true, "false": false, "no": false, "off": false}
)

// scalar reads a value by the type of its field and not by its spelling, so that `format: 1.10`
// keeps its last digit and `blocks: "010"` is ten.
func (d *decoder) scalar(key string, n *yaml.Node, into reflect.Value) {
	if n.Kind != yaml.ScalarNode {
		d.reject(key, n, "is %s, and must be a single value", describe(n))
		return
	}
	word := strings.ToLower(strings.TrimSpace(n.Value))
	var want string
	switch field := into.Addr().Interface().(type) {
	case *string:
		*field = strings.TrimSpace(n.Value)
	case *bool:
		var ok bool
		if *field, ok = booleans[word]; !ok {
			want = "true or false"
		}
	case *int:
		hasDefault := *field != 0
		*field, want = parseNumber(word)
		if want == "" && *field == 0 && hasDefault {
			want = "at least 1"
		}
	case *time.Duration:
		*field, want = parseDuration(key, word)
	}
	if want != "" {
		d.reject(key, n, "is %s, and must be %s", describe(n), want)
	}
}

// parseNumber returns the number, or else what word should have been.
func parseNumber(word string) (n int, want string) {
	digits := wholeNumber.FindStringSubmatch(word)
	if digits == nil {
		return 0, "a whole number in plain digits, such as 1024"
	}
	n, err := strconv.Atoi(strings.ReplaceAll(digits[1], "_", ""))
	if err != nil {
		return 0, "far smaller"
	}
	return n, ""
}

// parseDuration returns the duration, or else what word should have been.
func parseDuration(key, word string) (d time.Duration, want string) {
	d, err := time.ParseDuration(strings.ReplaceAll(word, " ", ""))
	switch {
	case err != nil && bareNumber.MatchString(word):
		return 0, fmt.Sprintf("a duration with a unit, such as %[1]ss or %[1]sms", word)
	case err != nil:
		return 0, "a duration with a unit, such as 500ms, 30s, 10m or 1h30m"
	case d == 0 && key == "timeouts.drain":
		return time.Nanosecond, "" // the user wants no wait, but a 0 would be replaced by the default
	case d == 0:
		return 0, "more than 0, such as 30s: no wait is without a deadline"
	}
	return d, ""
}

// stringMap reads a transport's env or options, which may have any keys.
func (d *decoder) stringMap(key string, n *yaml.Node) map[string]string {
	settings := map[string]string{}
	for _, e := range d.entries(key, n) {
		name, inner := e.key.Value, child(key, e.key.Value)
		if name == "" || strings.ContainsAny(name, "=\x00") {
			d.reject(inner, e.key, "is not a valid name: write NAME: value")
		} else if strings.HasSuffix(key, ".options") {
			settings[name] = d.option(inner, e.value)
		} else {
			settings[name] = d.text(inner, e.value)
		}
	}
	return settings
}

// option reads a plugin's option as the SDK expects it: a list as "a,b", and a map as JSON.
func (d *decoder) option(key string, n *yaml.Node) string {
	switch n = d.resolve(n); {
	case n == nil:
		return ""
	case n.Kind == yaml.SequenceNode:
		items := make([]string, len(n.Content))
		for i, item := range n.Content {
			if items[i] = d.text(key, item); strings.Contains(items[i], ",") {
				d.reject(key, item, "has an entry with a comma, which the plugin would take for two")
			}
		}
		return strings.Join(items, ",")
	case n.Kind == yaml.MappingNode:
		object := map[string]string{}
		for _, e := range d.entries(key, n) {
			object[e.key.Value] = d.text(child(key, e.key.Value), e.value)
		}
		text, _ := json.Marshal(object) // a map of strings cannot fail
		return string(text)
	}
	return n.Value
}

func (d *decoder) text(key string, n *yaml.Node) string {
	if n = d.resolve(n); n == nil {
		return ""
	}
	if n.Kind != yaml.ScalarNode {
		d.reject(key, n, "is %s, and must be a single value", describe(n))
	}
	return n.Value
}

func describe(n *yaml.Node) string {
	switch n.Kind {
	case yaml.SequenceNode:
		return "a list"
	case yaml.MappingNode:
		return "a map"
	}
	return fmt.Sprintf("%.80q", n.Value)
}
