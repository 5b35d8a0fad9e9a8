package e2e

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

func TestAFrozenPluginIsFencedBeforeItsPullsEnd(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		producer := open(t, "producer", on(transport))
		consumer, faults := paused(t, transport, briefStall)
		pull := consumer.StartPull(producer.StartOffer()).InMidRead()

		plugin := consumer.plugin()
		rig.Freeze(plugin)
		faults.Set(faulty.None)
		pull.FailsAs(host.CodePluginCrashed, "answered no ping")
		require.False(t, procfs.Runs(plugin.Pid), "a SIGCONT could still make it write")
		rig.Thaw(plugin)
		works(producer, consumer)
	})
}

func TestAReadThatNeverReturnsIsFenced(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, faults := paused(t, "tcp", briefStall)
	plugin := consumer.plugin()
	faults.Set(faulty.Hang)

	consumer.StartPull(producer.StartOffer()).FailsAs(host.CodeStalled, "no byte came")
	require.False(t, procfs.Runs(plugin.Pid))
	faults.Set(faulty.None)
	works(producer, consumer)
}

func TestASlowReadIsNotAStall(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, faults := paused(t, "tcp", briefStall)
	faults.Set(faulty.Slow)
	long := hosttest.NewPrompt()
	long.Tokens = 512 // 64 slices of 50 ms

	consumer.StartPull(producer.OfferOf(long)).EndsOK()
}

func TestAPluginThatKeepsWritingIsFencedBeforeTheEvent(t *testing.T) {
	endings := map[faulty.Fault]struct {
		code  host.Code
		cause string
	}{
		faulty.Scribble:    {host.CodeCancelled, "cancel"},
		faulty.NotStopped:  {host.CodeTransportError, "could not be stopped"},
		faulty.HugeMessage: {host.CodePluginCrashed, "broke the protocol.*larger than max"},
		faulty.DropSession: {host.CodePluginCrashed, faulty.ErrorText},
	}
	each(t, []faulty.Fault{faulty.Scribble, faulty.NotStopped, faulty.HugeMessage, faulty.DropSession}, func(t *testing.T, fault faulty.Fault) {
		faults := faulty.New(t, "tcp", fault)
		producer, consumer := open(t, "producer"), open(t, "consumer", onFaulty(faults))
		plugin := consumer.plugin()
		if fault == faulty.HugeMessage || fault == faulty.DropSession {
			faults.Set(faulty.None) // these last for the plugin's life, and are not for its successor
		}

		pull := consumer.StartPull(producer.StartOffer())
		if fault == faulty.Scribble {
			// Only Scribble writes zeros, and by then the plugin ignores a cancel.
			testkit.Eventually(t, "the plugin scribbles", func() bool { return bytes.Contains(consumer.Arena(), make([]byte, 64)) })
			pull.Cancel()
		}
		pull.FailsAs(endings[fault].code, endings[fault].cause)
		require.False(t, procfs.Runs(plugin.Pid), "the event came while the plugin could write")

		faults.Set(faulty.None)
		works(producer, consumer)
	})
}

func TestAFenceSparesTheBystandersOnBothSides(t *testing.T) {
	t.Parallel()
	source := open(t, "source")
	fenced, faults := paused(t, "tcp")
	reader, readerFaults := paused(t, "tcp")

	culprit := fenced.StartPull(source.StartOffer()).InMidRead()
	ownPull := fenced.StartPull(open(t, "other").StartOffer()).InMidRead()
	readersPull := reader.StartPull(fenced.StartOffer()).InMidRead()

	plugin := fenced.plugin()
	rig.Freeze(plugin)
	faults.Set(faulty.None)
	culprit.Cancel()
	culprit.FailsAs(host.CodeCancelled, "cancel")
	require.False(t, procfs.Runs(plugin.Pid))

	readerFaults.Set(faulty.None)
	ownPull.EndsOK()
	readersPull.EndsOK()
}

func TestClosingFencesAReadThatWillNotStop(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, _ := paused(t, "tcp", with(func(c *host.Config) { c.Timeouts.Drain = time.Millisecond }))
	offer := producer.StartOffer()
	pull := consumer.StartPull(offer).InMidRead()
	plugin := consumer.plugin()
	rig.Freeze(plugin)

	consumer.embedded.Drain(t.Context())
	require.False(t, procfs.Runs(plugin.Pid))
	pull.FailsAs(host.CodeShutdown, ".")
	offer.FailsAs(host.CodeAbandoned, "shutdown")
}
