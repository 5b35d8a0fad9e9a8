// Package models knows the shape of a model's KV cache, from a preset or from its config.json.
package models

import (
	"fmt"
	"strings"
)

// A Model is the part of a cache's description that the model decides.
type Model struct {
	// Name is the preset's, and ID the model's on Hugging Face.
	Name, ID string
	DType    string
	// With MLA a token has one latent vector of HeadSize values in each layer, and KVHeads is 1.
	Layers, KVHeads, HeadSize int
	MLA                       bool
	// Groups stands in place of those four if the cache is not one plain tensor.
	Groups []Group
}

// A Group is the layers that keep one kind of cache in one shape.
type Group struct {
	Name                               string
	DType                              string // if it is not the model's
	Layers, KVHeads, Vectors, HeadSize int
	Window                             int  // the most tokens that a layer looks back on, or 0 for all
	State                              bool // a request has one entry, however many tokens it has
}

var presets = []Model{
	{Name: "llama-3.1-8b", ID: "meta-llama/Llama-3.1-8B", DType: "bfloat16", Layers: 32, KVHeads: 8, HeadSize: 128},
	{Name: "llama-3.1-70b", ID: "meta-llama/Llama-3.1-70B", DType: "bfloat16", Layers: 80, KVHeads: 8, HeadSize: 128},
	{Name: "qwen3-0.6b", ID: "Qwen/Qwen3-0.6B", DType: "bfloat16", Layers: 28, KVHeads: 8, HeadSize: 128},
	{Name: "deepseek-v3", ID: "deepseek-ai/DeepSeek-V3", DType: "bfloat16", Layers: 61, KVHeads: 1, HeadSize: 576, MLA: true},
}

// Names lists the presets.
func Names() []string {
	names := make([]string, len(presets))
	for i, m := range presets {
		names[i] = m.Name
	}
	return names
}

// Lookup returns the preset with that name or ID, in any letter case.
func Lookup(name string) (Model, error) {
	for _, m := range presets {
		if strings.EqualFold(name, m.Name) || strings.EqualFold(name, m.ID) {
			return m, nil
		}
	}
	return Model{}, fmt.Errorf("unknown model %q: the presets are %s", name, strings.Join(Names(), ", "))
}
