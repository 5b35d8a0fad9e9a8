package sdk_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/sdk"
)

type everyOption struct {
	Device  string            `option:"device"`
	Fast    bool              `option:"fast"`
	Rails   int               `option:"rails"`
	Wait    time.Duration     `option:"wait"`
	Ports   []string          `option:"ports"`
	Params  map[string]string `option:"params"`
	Private float64
}

func defaultOptions() everyOption {
	return everyOption{Device: "eth0", Rails: 2, Wait: time.Second, Ports: []string{"p0"}, Params: map[string]string{"old": "1"}}
}

func TestOptionsReplaceDefaults(t *testing.T) {
	got := defaultOptions()
	shared := got.Params
	require.NoError(t, sdk.NewOptions(map[string]string{
		"device": "", "fast": "True", "rails": "-3", "wait": "1m30s", "ports": " a, b,,", "params": `{"new": "2"}`,
	}).Decode(&got))
	assert.Equal(t, everyOption{
		Fast: true, Rails: -3, Wait: 90 * time.Second, Ports: []string{"a", "b"}, Params: map[string]string{"new": "2"},
	}, got)
	assert.Equal(t, defaultOptions().Params, shared, "the default's map was changed")
}

func TestNoOptionsKeepDefaults(t *testing.T) {
	for _, options := range []*sdk.Options{nil, sdk.NewOptions(nil)} {
		got := defaultOptions()
		require.NoError(t, options.Decode(&got))
		assert.Equal(t, defaultOptions(), got)
	}
}

func TestBadOptionsAreAllNamed(t *testing.T) {
	err := sdk.NewOptions(map[string]string{
		"fast": "maybe", "rails": "2.5", "wait": "5", "params": "a=b", "Private": "1", "device": "ib0",
	}).Decode(new(everyOption))
	assert.EqualError(t, err, `unknown option "Private" (the options are device, fast, params, ports, rails, wait); `+
		`option fast is "maybe", and must be true or false; `+
		`option params is "a=b", and must be a map, such as {"key": "value"}; `+
		`option rails is "2.5", and must be a whole number; `+
		`option wait is "5", and must be a duration with a unit, such as 5s`)

	err = sdk.NewOptions(map[string]string{"x": "1"}).Decode(&struct{}{})
	assert.EqualError(t, err, `unknown option "x" (this plugin has no options)`)
}

func TestABadTargetFailsWithNoOptionGiven(t *testing.T) {
	var unexported struct {
		rails int `option:"rails"`
	}
	var unsupported struct {
		Port uint16 `option:"port"`
	}
	for _, c := range []struct {
		into any
		says string
	}{
		{nil, "needs a pointer to a struct"},
		{everyOption{}, "needs a pointer to a struct"},
		{(*everyOption)(nil), "needs a pointer to a struct"},
		{new(int), "needs a pointer to a struct"},
		{&unexported, "unexported field rails"},
		{&unsupported, "field Port of type uint16"},
	} {
		assert.ErrorContains(t, sdk.NewOptions(nil).Decode(c.into), c.says)
	}
}
