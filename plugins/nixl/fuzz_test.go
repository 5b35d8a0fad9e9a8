package nixl

import (
	"encoding/binary"
	"hash/crc32"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzAddress(f *testing.F) {
	good, err := address{Agent: "a", Backend: "UCX", Regions: []region{{4096, 4096}}, Metadata: []byte("m")}.marshal()
	require.NoError(f, err)
	f.Add(good[crc32.Size:])
	f.Fuzz(func(t *testing.T, body []byte) {
		data := append(binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(body)), body...)
		a, err := parseAddress(data)
		if err != nil {
			return
		}
		require.NotEmpty(t, a.Agent)
		require.NotEmpty(t, a.Regions)
		data[len(data)/2] ^= 1
		_, err = parseAddress(data)
		require.ErrorContains(t, err, "damaged")
	})
}

func FuzzRoutes(f *testing.F) {
	f.Add(tables)
	f.Fuzz(func(t *testing.T, log string) {
		var p routeParser
		for line := range strings.Lines(log) {
			routes, _ := p.parse(line)
			for _, r := range routes {
				require.Contains(t, log, "ucp_get")
				require.Contains(t, line, r.transport+"/"+r.device)
			}
		}
	})
}
