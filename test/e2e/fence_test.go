package e2e

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

func TestAFrozenPluginIsFencedBeforeItsPullsEnd(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		producer := open(t, "producer", on(transport))
		consumer, faults := paused(t, transport, briefStall)
		pull := consumer.pull(producer.offer()).inMidRead()

		plugin := consumer.plugin()
		rig.Freeze(plugin)
		faults.Set(faulty.None)
		pull.failsAs(host.CodePluginCrashed, "answered no ping")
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

	consumer.pull(producer.offer()).failsAs(host.CodeStalled, "no byte came")
	require.False(t, procfs.Runs(plugin.Pid))
	faults.Set(faulty.None)
	works(producer, consumer)
}

func TestASlowReadIsNotAStall(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, faults := paused(t, "tcp", briefStall)
	faults.Set(faulty.Slow)
	long := newPrompt()
	long.tokens = 512 // 64 slices of 50 ms

	consumer.pull(producer.offerOf(long)).endsOK()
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

		pull := consumer.pull(producer.offer())
		if fault == faulty.Scribble {
			// Only Scribble writes zeros, and by then the plugin ignores a cancel.
			testkit.Eventually(t, "the plugin scribbles", func() bool { return bytes.Contains(consumer.Arena(), make([]byte, 64)) })
			pull.cancel()
		}
		pull.failsAs(endings[fault].code, endings[fault].cause)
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

	culprit := fenced.pull(source.offer()).inMidRead()
	ownPull := fenced.pull(open(t, "other").offer()).inMidRead()
	readersPull := reader.pull(fenced.offer()).inMidRead()

	plugin := fenced.plugin()
	rig.Freeze(plugin)
	faults.Set(faulty.None)
	culprit.cancel()
	culprit.failsAs(host.CodeCancelled, "cancel")
	require.False(t, procfs.Runs(plugin.Pid))

	readerFaults.Set(faulty.None)
	ownPull.endsOK()
	readersPull.endsOK()
}

func TestClosingFencesAReadThatWillNotStop(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, _ := paused(t, "tcp", with(func(c *host.Config) { c.Timeouts.Drain = time.Millisecond }))
	offer := producer.offer()
	pull := consumer.pull(offer).inMidRead()
	plugin := consumer.plugin()
	rig.Freeze(plugin)

	consumer.embedded.Drain(t.Context())
	require.False(t, procfs.Runs(plugin.Pid))
	pull.failsAs(host.CodeShutdown, ".")
	offer.failsAs(host.CodeAbandoned, "shutdown")
}
