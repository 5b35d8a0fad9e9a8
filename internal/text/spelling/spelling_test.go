package spelling

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNearest(t *testing.T) {
	valid := []string{"blocks", "block_size", "layers", "kv_heads", "mla"}
	for typed, want := range map[string]string{
		"block": "blocks", "blockSize": "block_size", "block-size": "block_size", "LAYERS": "layers", "mal": "mla",
		"num_hidden_layers": "layers", "heads": "kv_heads", "priority": "", "x": "", "": "",
	} {
		assert.Equal(t, want, Nearest(typed, valid), typed)
	}
}
