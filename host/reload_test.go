package host

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPortOffsetMovesOnlyTCPsFixedPorts(t *testing.T) {
	for _, c := range []struct{ name, port, want string }{
		{"tcp", "7100", "7102"}, {"tcp", "0", "0"}, {"tcp", "http", "http"}, {"other", "7100", "7100"},
	} {
		given := map[string]string{"port": c.port, "advertise_port": c.port, "streams": "4"}
		want := map[string]string{"port": c.want, "advertise_port": c.want, "streams": "4"}
		assert.Equal(t, want, Transport{Name: c.name, Options: given}.shiftedOptions(2))
		assert.Equal(t, c.port, given["port"])
	}
}
