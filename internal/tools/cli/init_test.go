package cli

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
)

// hybridFile has a layer of each kind, and takes more keys.
const hybridFile = `{"model_type": "qwen3_next", "num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 20,
	"layer_types": ["full_attention", "sliding_attention", "linear_attention", "linear_attention"], "linear_conv_kernel_dim": 4,
	"linear_num_key_heads": 2, "linear_key_head_dim": 5, "linear_num_value_heads": 4, "linear_value_head_dim": 6, %s}`

func initFrom(t *testing.T, keys, flags string) (code int, stderr string) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("config.json", fmt.Appendf(nil, hybridFile, keys), 0o600))
	code, _, stderr = runLine(t, "init --model . -o kvhaul.yaml "+flags)
	return code, stderr
}

func TestInitWritesGroups(t *testing.T) {
	code, stderr := initFrom(t, `"dtype": "bfloat16", "mamba_ssm_dtype": "float32", "_name_or_path": "a\"\nlisten: {x} # \u2028\u0000"`,
		"--dtype fp8_e4m3 --blocks 640 --block-size 8 --tp-size 2 --tp-rank 1")
	require.Equal(t, 0, code, stderr)
	config, err := host.LoadConfig("kvhaul.yaml")
	require.NoError(t, err)
	assert.Equal(t, []any{"a\"\nlisten: {x} # \u2028\x00", 2, 1}, []any{config.Cache.Model, config.Cache.TPSize, config.Cache.TPRank})

	var groups []string
	for _, g := range config.Cache.Groups {
		groups = append(groups, fmt.Sprintf("%s %s %dx%dx%dx%d in %dx%d", g.Name, g.DType, g.Layers, g.KVHeads, g.Vectors, g.HeadSize, g.Blocks, g.BlockSize))
	}
	// There is room for ten requests, and 20 tokens touch at most four blocks of 8.
	assert.Equal(t, []string{
		"full fp8_e4m3 1x2x2x8 in 640x8", "sliding fp8_e4m3 1x2x2x8 in 40x8",
		"conv_q bfloat16 2x2x1x15 in 10x1", "conv_k bfloat16 2x2x1x15 in 10x1", "conv_v bfloat16 2x4x1x18 in 10x1",
		"state float32 2x4x1x30 in 10x1",
	}, groups)
}

func TestInitWritesNothingThatItDoubts(t *testing.T) {
	for _, c := range []struct{ keys, flags, says string }{
		{`"dtype": "bfloat16", "num_loops": 2`, "", `"num_loops"`},
		{`"dtype": "bfloat16"`, "--tp-size 3", "kv_heads"},
		{`"dtype": "bfloat16", "mamba_ssm_dtype": "x}\n"`, "", "must be one of"},
	} {
		code, stderr := initFrom(t, c.keys, c.flags)
		assert.Equal(t, 2, code, c)
		assert.Contains(t, stderr, c.says)
		assert.NoFileExists(t, "kvhaul.yaml")
	}
}
