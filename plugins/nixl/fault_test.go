package nixl_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
)

func TestAHostSurvivesTheDoublesFaults(t *testing.T) {
	for fault, want := range map[nixltest.Fault]struct {
		code   host.Code
		cause  string
		killed bool
	}{
		nixltest.Disconnect: {host.CodePeerLost, "lost its connection", false},
		nixltest.Segfault:   {host.CodePluginCrashed, "SIGSEGV", true},
		nixltest.FailLate:   {host.CodeTransportError, "nixl_capi_get_xfer_status", true},
		nixltest.Hang:       {host.CodeCancelled, "", true},
		nixltest.Late:       {host.CodeCancelled, "", true},
	} {
		t.Run(string(fault), func(t *testing.T) {
			t.Parallel()
			faults := nixltest.NewFaults(t)
			p := startProducer(t, config(t, 8, nil, onDouble(t, nixltest.NewFaults(t))))
			c := startConsumer(t, config(t, 8, nil, onDouble(t, faults)))
			c.pullOK(t, p, 40)
			pid := c.plugin(t).PID

			faults.Set(fault)
			c.start(t, c.offer(t, p, 40))
			if want.code == host.CodeCancelled {
				faults.AwaitFault()
				c.Cancel(pullID)
			}
			event := c.event(t)
			assert.Equal(t, want.code, event.Code, event.Cause)
			assert.Contains(t, event.Cause, want.cause)
			if want.killed {
				require.False(t, procfs.Runs(pid), "the event came while the plugin could still write")
			} else {
				assert.Equal(t, pid, c.plugin(t).PID)
			}

			faults.Set(nixltest.None)
			c.pullOK(t, p, 40)
		})
	}
}

func TestAnOptionalPluginWithoutNIXLGivesWay(t *testing.T) {
	c := config(t, 8, nil, settings{"library": "/nowhere"})
	_, err := host.Open(t.Context(), c)
	require.ErrorContains(t, err, "Install NIXL")

	c.Transports[0].Optional = true
	c.Transports = append(c.Transports, host.Transport{Name: "tcp", Path: testbin.Build(t, "cmd/kvhaul-plugin-tcp")})
	reader := startConsumer(t, c)
	assert.Equal(t, "tcp", reader.pullOK(t, startProducer(t, c), 40).Transport)
	assert.Contains(t, reader.Status().Transports[0].Detail, "Install NIXL")
}
