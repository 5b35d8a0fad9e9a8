package sdk

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Options are the operator's settings for one transport. A plugin that never decodes them
// takes none, and its start fails if any are given.
type Options struct {
	values     map[string]string
	portOffset Port
	decoded    bool
}

// A Port is an option that names a network port. If the operator gives it a value above 0, the host's
// port_offset is added, so that the workers of an engine can share one config.
type Port int

// NewOptions returns options with the given values, for tests.
func NewOptions(values map[string]string) *Options { return &Options{values: values} }

// Decode sets those fields of the struct that into points to whose `option:"name"` tag names a
// given option. The others keep their defaults. An option that no field takes is an error. With more
// structs, it sets the fields of all.
//
// A field is a string, bool, int, [Port], time.Duration, []string (given as "a,b") or map[string]string
// (given as a JSON object of strings). A host puts a config's lists and maps in those forms.
func (o *Options) Decode(into any, more ...any) error {
	fields := map[string]any{}
	for _, each := range append([]any{into}, more...) {
		if err := addFields(fields, each); err != nil {
			return err
		}
	}
	if o == nil {
		return nil
	}
	o.decoded = true

	known := "this plugin has no options"
	if len(fields) > 0 {
		known = "the options are " + strings.Join(slices.Sorted(maps.Keys(fields)), ", ")
	}
	var problems []string
	for _, name := range slices.Sorted(maps.Keys(o.values)) {
		if field, ok := fields[name]; !ok {
			problems = append(problems, fmt.Sprintf("unknown option %q (%s)", name, known))
		} else if want, _ := parseOption(field, o.values[name]); want != "" {
			problems = append(problems, fmt.Sprintf("option %s is %q, and must be %s", name, o.values[name], want))
		} else if port, ok := field.(*Port); ok && *port > 0 {
			*port += o.portOffset
		}
	}
	if problems != nil {
		return errors.New(strings.Join(problems, "; "))
	}
	return nil
}

// addFields adds a pointer to each tagged field of a struct, by its option's name.
func addFields(fields map[string]any, into any) error {
	target := reflect.ValueOf(into)
	if target.Kind() != reflect.Pointer || target.Elem().Kind() != reflect.Struct {
		return fmt.Errorf("Options.Decode needs a pointer to a struct, not %T", into)
	}
	for field, value := range target.Elem().Fields() {
		name, ok := field.Tag.Lookup("option")
		if !ok {
			continue
		}
		// The plugin's author should hear of these, and not the first operator to use the option.
		if !field.IsExported() {
			return fmt.Errorf("Options.Decode cannot set the unexported field %s", field.Name)
		}
		if fields[name] != nil {
			return fmt.Errorf("Options.Decode has two fields for the option %s", name)
		}
		if _, supported := parseOption(reflect.New(field.Type).Interface(), ""); !supported {
			return fmt.Errorf("Options.Decode cannot set the field %s of type %s: "+
				"use string, bool, int, sdk.Port, time.Duration, []string or map[string]string", field.Name, field.Type)
		}
		fields[name] = value.Addr().Interface()
	}
	return nil
}

// parseOption sets *field from text, or returns what text should have been.
func parseOption(field any, text string) (want string, supported bool) {
	var err error
	switch f := field.(type) {
	case *string:
		*f = text
	case *[]string:
		*f = nil
		for item := range strings.SplitSeq(text, ",") {
			if item = strings.TrimSpace(item); item != "" {
				*f = append(*f, item)
			}
		}
	case *bool:
		want = "true or false"
		*f, err = strconv.ParseBool(strings.ToLower(text))
	case *int:
		want = "a whole number"
		*f, err = strconv.Atoi(text)
	case *Port:
		return parseOption((*int)(f), text)
	case *time.Duration:
		want = "a duration with a unit, such as 5s"
		*f, err = time.ParseDuration(text)
	case *map[string]string:
		want = `a map, such as {"key": "value"}`
		*f = nil // Unmarshal would keep the default's entries
		err = json.Unmarshal([]byte(text), f)
	default:
		return "", false
	}
	if err == nil {
		return "", true
	}
	return want, true
}
