package layout

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSpellingsOfADType(t *testing.T) {
	for given, want := range map[string]string{
		"BF16": "bfloat16", "torch.bfloat16": "bfloat16", "Half": "float16", "torch.float8_e4m3fn": "fp8_e4m3", "float": "float32",
	} {
		s := llama70B(1, 16, 1)
		s.Groups[0].DType = given
		assert.Equal(t, want, mustNew(t, s).Groups[0].DType)
	}
}

func TestEveryProblemIsReported(t *testing.T) {
	s := llama70B(1, 1, 8)
	s.Model, s.TPRank, s.PPRank = "", 8, 1
	s.Groups = append(s.Groups, GroupSpec{
		Name: DefaultGroup, DType: "int4", Layers: 2, LayerRange: []int{1, 3}, KVHeads: 12, Vectors: 3, HeadSize: -1, Blocks: 1, BlockSize: 1, Order: []string{"layer"},
	})
	_, problems := New(s)
	var keys []string
	for _, p := range problems {
		keys = append(keys, p.Key)
	}
	assert.Equal(t, []string{
		"model", "groups[1].dtype", "groups[1].layer_range", "groups[1].vectors", "groups[1].head_size", "groups[1].order", "groups[1].name",
		"tp_size", "tp_rank", "pp_rank",
	}, keys)
}

func TestASizeThatWouldOverflowIsRefused(t *testing.T) {
	_, problems := New(llama70B(math.MaxInt32, math.MaxInt32, 1))
	assert.Len(t, problems, 1)
}

func TestCompatibleNamesEachFieldWithBothValues(t *testing.T) {
	ours, theirs := mustNew(t, llama70B(4, 16, 1)), llama70B(9, 32, 4)
	assert.NoError(t, ours.Compatible(mustNew(t, theirs)))
	theirs.Groups[0].DType, theirs.Groups[0].Layers = "float16", 32
	assert.EqualError(t, ours.Compatible(mustNew(t, theirs)), `dtype is "bfloat16" here and "float16" there; layers is 80 here and 32 there`)

	theirs.Groups = append(theirs.Groups, ours.Groups[0].GroupSpec)
	theirs.Groups[0].Name = "only-theirs"
	assert.NoError(t, ours.Compatible(mustNew(t, theirs)))
	theirs.Groups[1].Vectors, theirs.Groups[1].Format = 1, "packed"
	assert.EqualError(t, ours.Compatible(mustNew(t, theirs)), `vectors of the group kv is 2 here and 1 there; format of the group kv is "" here and "packed" there`)
}
