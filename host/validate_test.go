package host_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
)

func ExampleConfig_Validate() {
	config := host.Config{
		Cache:    host.Cache{Model: "Qwen/Qwen3-0.6B", DType: "bfloat16", Layers: 28, KVHeads: 8, HeadSize: 128},
		Attempts: -1,
	}
	fmt.Println(config.Validate())
	// Output:
	// cache.blocks is required, and must be at least 1
	// attempts is -1, and must be at least 1
}

func TestValidateGivesTheErrorsOfOpen(t *testing.T) {
	t.Setenv("KVHAUL_SECRET", "")
	cache := host.Cache{Model: "m", DType: "half", Layers: 2, KVHeads: 4, HeadSize: 8, Blocks: 10}
	for key, config := range map[string]host.Config{
		"cache.model":        {},
		"listen":             {Cache: cache, Listen: "nowhere"},
		"timeouts.stall":     {Cache: cache, Timeouts: host.Timeouts{Stall: 1}},
		"transports[1].name": {Cache: cache, Transports: []host.Transport{{Name: "tcp"}, {Name: "TCP"}}},
		"Secret":             {Cache: cache, Secret: "short"},
	} {
		err := config.Validate()
		var first *host.ConfigError
		require.ErrorAs(t, err, &first, key)
		assert.Equal(t, key, first.Key)
		_, openErr := host.Open(t.Context(), config)
		assert.Equal(t, openErr, err, key)
	}
}

func TestValidateJudgesByTheConfigAlone(t *testing.T) {
	t.Setenv("KVHAUL_SECRET", "short")
	config := host.Config{
		Cache:      host.Cache{Model: "m", DType: "half", Layers: 2, KVHeads: 4, HeadSize: 8, Blocks: 10},
		Transports: []host.Transport{{Name: "Absent"}},
	}
	assert.NoError(t, config.Validate())
	config.SecretFile = "absent"
	assert.NoError(t, config.Validate())
	assert.Equal(t, "Absent", config.Transports[0].Name, "the caller's config is not changed")
}
