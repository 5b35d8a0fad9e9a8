package host

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The files are the examples of the first release with that format, and what its `kvhaul init` wrote.
func TestConfigsOfFormat1Load(t *testing.T) {
	paths, err := filepath.Glob("testdata/format1/*")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		config, err := LoadConfig(path)
		require.NoError(t, err)
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		text := string(data)
		assert.Contains(t, text, config.Cache.Model, path)
		assert.Equal(t, strings.Contains(text, "mla: true"), config.Cache.MLA, path)
		assert.Len(t, config.Cache.Groups, strings.Count(text, "vectors:"), path)
	}
}
