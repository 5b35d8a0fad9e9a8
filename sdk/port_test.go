package sdk

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThePortOffsetMovesOnlyFixedPorts(t *testing.T) {
	type options struct {
		Port    Port `option:"port"`
		Unset   Port `option:"unset"`
		Streams int  `option:"streams"`
	}
	for given, want := range map[string]Port{"7100": 7102, "0": 0} {
		values := map[string]string{"port": given, "streams": "4"}
		got := options{Unset: 9}
		require.NoError(t, (&Options{values: values, portOffset: 2}).Decode(&got))
		assert.Equal(t, options{Port: want, Unset: 9, Streams: 4}, got)
		assert.Equal(t, given, values["port"])
	}
	err := (&Options{values: map[string]string{"port": "http"}, portOffset: 2}).Decode(new(options))
	assert.ErrorContains(t, err, `option port is "http"`)
}
