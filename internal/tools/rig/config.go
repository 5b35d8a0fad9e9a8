package rig

import (
	"os"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/kvhaul/kvhaul/host"
)

// writeConfig writes config as a file. A zero field means "the default" in Go but may be refused
// in a file, so it is left out.
func writeConfig(path string, config host.Config) error {
	var root yaml.Node
	if err := root.Encode(config); err != nil {
		return err
	}
	dropZeros(&root)
	text, err := yaml.Marshal(&root)
	if err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}

func dropZeros(n *yaml.Node) {
	if n.Kind != yaml.MappingNode {
		for _, item := range n.Content {
			dropZeros(item)
		}
		return
	}
	var kept []*yaml.Node
	for pair := range slices.Chunk(n.Content, 2) {
		key, value := pair[0], pair[1]
		if key.Value != "env" && key.Value != "options" { // in these, an empty value means something
			dropZeros(value)
		}
		zero := value.Value == "" || value.Value == "0s" || value.Tag == "!!int" && value.Value == "0"
		if len(value.Content) > 0 || !zero {
			kept = append(kept, key, value)
		}
	}
	n.Content = kept
}
