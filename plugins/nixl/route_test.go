package nixl

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// tables has the form of UCX 1.22's. The routes of other operations, and of
// empty reads, must not be taken for those of the payload.
const tables = `
+-------------------------------------------------------------------+
| ucp_context_0 inter-node cfg#1                                    |
| remote memory write by ucp_put* from host memory to host          |
+----------+--------------------+-----------------------------------+
|  Range   |    Description     |              Config               |
+----------+--------------------+-----------------------------------+
|   0..inf | software emulation | tcp/eth0                          |
+----------+--------------------+-----------------------------------+
| ucp_context_0 inter-node cfg#1                                    |
| remote memory read by ucp_get*(multi) into host memory from host  |
+----------+--------------------+-----------------------------------+
|  Range   |    Description     |              Config               |
+----------+--------------------+-----------------------------------+
|        0 | software emulation | tcp/eth0                          |
|    1..64 | copy-out           | rc_mlx5/mlx5_0:1/path0            |
|  65..inf | (?) zero-copy      | 50% on rc_mlx5/mlx5_0:1/path0 and 50% on dc_mlx5/mlx5_1:1 |
+----------+--------------------+-----------------------------------+`

func TestUCXLog(t *testing.T) {
	var passedOn strings.Builder
	u, err := newUCXLog(hclog.New(&hclog.LoggerOptions{Output: &passedOn}))
	require.NoError(t, err)
	defer u.pipe.Close()

	for line := range strings.Lines(tables[1:] + "\n") {
		fmt.Fprintf(u.pipe, "[1766642000.000001] [node:4711 :0]   %s", line)
	}
	for i := range 5 {
		fmt.Fprintf(u.pipe, "[1766642000.000002] [node:4711 :0]   sock.c:1 UCX  ERROR trouble %d\n", i)
	}
	fmt.Fprint(u.pipe, strings.Repeat("x", 3*maxLogLine-3), "\nhalf a li")
	u.catchUp()

	assert.Equal(t, "rc_mlx5/mlx5_0:1 (copy-out, zero-copy) and dc_mlx5/mlx5_1:1 (zero-copy)", describeRoutes(u.seenRoutes()))
	assert.Equal(t, []string{"trouble 3", "trouble 4"}, u.takeWarnings())
	assert.Empty(t, u.takeWarnings())
	assert.Equal(t, 5, strings.Count(passedOn.String(), "UCX: trouble"))
	assert.False(t, strings.Contains(passedOn.String(), "ucp_get"), "tables should stay out of the log")
}
