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
		s.DType = given
		assert.Equal(t, want, mustNew(t, s).DType)
	}
}

func TestEveryProblemIsReported(t *testing.T) {
	_, problems := New(Spec{DType: "int4", Layers: -1, KVHeads: 12, HeadSize: 1, Blocks: 1, BlockSize: 1, MLA: true, Order: []string{"layer"}, TPSize: 8, TPRank: 8})
	var keys []string
	for _, p := range problems {
		keys = append(keys, p.Key)
	}
	assert.Equal(t, []string{"model", "dtype", "layers", "kv_heads", "order", "tp_size", "tp_rank"}, keys)
}

func TestASizeThatWouldOverflowIsRefused(t *testing.T) {
	_, problems := New(llama70B(math.MaxInt32, math.MaxInt32, 1))
	assert.Len(t, problems, 1)
}

func TestCompatibleNamesEachFieldWithBothValues(t *testing.T) {
	ours, theirs := mustNew(t, llama70B(4, 16, 1)), mustNew(t, llama70B(9, 32, 4)).Spec
	assert.NoError(t, ours.Compatible(theirs))
	theirs.DType, theirs.Layers = "float16", 32
	assert.EqualError(t, ours.Compatible(theirs), `dtype is "bfloat16" here and "float16" there; layers is 80 here and 32 there`)
}
