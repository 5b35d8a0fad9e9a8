package layout

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
)

// Compatible returns nil if the two caches hold the same kind of vectors, in whatever layout, in
// each group that both have. Its error names each field that differs, with both values.
func (g *Geometry) Compatible(theirs *Geometry) error {
	var differences []string
	compare := func(field string, here, there any) {
		if here != there {
			differences = append(differences, fmt.Sprintf("%s is %#v here and %#v there", field, here, there))
		}
	}
	compare("model", g.Model, theirs.Model)
	plain := g.Plain() && theirs.Plain()
	for _, here := range g.Groups {
		there := theirs.Group(here.Name)
		if there == nil {
			continue
		}
		of := ""
		if !plain {
			of = " of the group " + here.Name
		}
		compare("dtype"+of, here.DType, there.DType)
		compare("layers"+of, here.Layers, there.Layers)
		compare("kv_heads"+of, here.KVHeads, there.KVHeads)
		compare("head_size"+of, here.HeadSize, there.HeadSize)
		if plain {
			compare("mla", here.Vectors == 1, there.Vectors == 1)
		} else {
			compare("vectors"+of, here.Vectors, there.Vectors)
		}
		compare("format"+of, here.Format, there.Format)
	}
	compare("format", g.Format, theirs.Format)
	if differences == nil {
		return nil
	}
	return errors.New(strings.Join(differences, "; "))
}

// Same returns nil if the two are one cache in one layout. Its error names what differs.
func (g *Geometry) Same(other *Geometry) error {
	var differences []string
	compare := func(field string, was, is any) {
		if !reflect.DeepEqual(was, is) {
			differences = append(differences, fmt.Sprintf("%s was %v and is %v", field, was, is))
		}
	}
	compare("model", g.Model, other.Model)
	compare("format", g.Format, other.Format)
	compare("tp_size", g.Rank.Size, other.Rank.Size)
	compare("tp_rank", g.Rank.Index, other.Rank.Index)
	compare("pp_size", g.Stage.Size, other.Stage.Size)
	compare("pp_rank", g.Stage.Index, other.Stage.Index)
	compare("the number of groups", len(g.Groups), len(other.Groups))
	for i, was := range g.Groups[:min(len(g.Groups), len(other.Groups))] {
		is, of := other.Groups[i], ""
		if !g.Plain() {
			of = " of the group " + was.Name
		}
		compare("name"+of, was.Name, is.Name)
		compare("dtype"+of, was.DType, is.DType)
		compare("layers"+of, was.Layers, is.Layers)
		compare("kv_heads"+of, was.KVHeads, is.KVHeads)
		compare("vectors"+of, was.Vectors, is.Vectors)
		compare("head_size"+of, was.HeadSize, is.HeadSize)
		compare("blocks"+of, was.Blocks, is.Blocks)
		compare("block_size"+of, was.BlockSize, is.BlockSize)
		compare("order"+of, was.Order, is.Order)
		compare("format"+of, was.Format, is.Format)
		if was.Layers == is.Layers {
			compare("layer_range"+of, was.LayerRange, is.LayerRange)
		}
	}
	if differences == nil {
		return nil
	}
	return errors.New(strings.Join(differences, "; "))
}
