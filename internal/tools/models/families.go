package models

import (
	_ "embed"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"
)

// A family is what a model's code knows and its config.json does not say.
type family struct {
	Defaults   object                       // for keys that the file leaves out
	Needs      []string                     // keys whose default is not in Defaults, and cannot be worked out
	Ignores    []string                     // keys that look like signs, and do not change this family's cache
	Placement  string                       // one of placements
	State      string                       // one of states
	Overrides  map[string]map[string]string // for a kind of attention, the keys that stand in for others
	Attentions int                          // in each layer, if more than one
	Index      bool                         // it keeps index keys
	Blocks     bool                         // block_configs describes its layers
	SharesKV   bool                         `yaml:"shares_kv"`
	Note       string                       // what the user should know of the result
	Refusal    string                       // why init cannot describe it
	unknown    bool
}

//go:embed families.yaml
var familiesYAML string

var families = sync.OnceValue(func() map[string]family {
	var rows map[string]family
	decoder := yaml.NewDecoder(strings.NewReader(familiesYAML))
	decoder.KnownFields(true)
	if err := decoder.Decode(&rows); err != nil {
		panic(err) // any test of this package would show it
	}
	byName := map[string]family{}
	for names, f := range rows {
		for name := range strings.FieldsSeq(names) {
			byName[name] = f
		}
	}
	return byName
})

// familyOf goes by the first name that the language model, or else a model around it, states.
// A file with no name at all was written by hand, and has no defaults to miss.
func familyOf(outermostFirst []object) (name string, f family) {
	for _, o := range outermostFirst {
		if classes, _ := o["architectures"].([]any); len(classes) > 0 && name == "" {
			name = text(classes[0])
		}
		if text(o["model_type"]) != "" {
			name = text(o["model_type"])
		}
	}
	f, known := families()[text(outermostFirst[0]["model_type"])+"/"+name]
	if !known {
		f, known = families()[strings.TrimSuffix(name, "_text")]
	}
	f.unknown = !known && name != ""
	return name, f
}
