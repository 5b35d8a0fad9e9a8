package e2e

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/rogue"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

func TestAFrozenPluginIsFencedBeforeItsPullsEnd(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		producer := open(t, "producer", on(transport))
		consumer, director := paused(t, transport, briefStall)
		pull := consumer.pull(producer.offer()).inMidRead()

		plugin := consumer.plugin()
		rig.Freeze(plugin)
		director.Set(rogue.Honest)
		pull.failsAs(host.CodePluginCrashed, "answered no ping")
		require.False(t, procfs.Runs(plugin.Pid), "a SIGCONT could still make it write")
		rig.Thaw(plugin)
		works(producer, consumer)
	})
}

func TestAReadThatNeverReturnsIsFenced(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, director := paused(t, "tcp", briefStall)
	plugin := consumer.plugin()
	director.Set(rogue.Hang)

	consumer.pull(producer.offer()).failsAs(host.CodeStalled, "no byte came")
	require.False(t, procfs.Runs(plugin.Pid))
	director.Set(rogue.Honest)
	works(producer, consumer)
}

func TestASlowReadIsNotAStall(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, director := paused(t, "tcp", briefStall)
	director.Set(rogue.Slow)
	long := newPrompt()
	long.tokens = 512 // 64 slices of 50 ms

	consumer.pull(producer.offerOf(long)).endsOK()
}

func TestAPluginThatKeepsWritingIsFencedBeforeTheEvent(t *testing.T) {
	endings := map[rogue.Mode]struct {
		code  host.Code
		cause string
	}{
		rogue.Scribble:    {host.CodeCancelled, "cancel"},
		rogue.NotStopped:  {host.CodeTransportError, "could not be stopped"},
		rogue.HugeMessage: {host.CodePluginCrashed, "broke the protocol.*larger than max"},
		rogue.DropSession: {host.CodePluginCrashed, rogue.Complaint},
	}
	each(t, []rogue.Mode{rogue.Scribble, rogue.NotStopped, rogue.HugeMessage, rogue.DropSession}, func(t *testing.T, mode rogue.Mode) {
		director := rogue.New(t, "tcp", mode)
		producer, consumer := open(t, "producer"), open(t, "consumer", directed(director))
		plugin := consumer.plugin()
		if mode == rogue.HugeMessage || mode == rogue.DropSession {
			director.Set(rogue.Honest) // these last for the plugin's life, and are not for its successor
		}

		pull := consumer.pull(producer.offer())
		if mode == rogue.Scribble {
			// Zeros are the plugin's own, so it is past the point where it would heed a cancel.
			testkit.Eventually(t, "the plugin scribbles", func() bool { return bytes.Contains(consumer.Arena(), make([]byte, 64)) })
			pull.cancel()
		}
		pull.failsAs(endings[mode].code, endings[mode].cause)
		require.False(t, procfs.Runs(plugin.Pid), "the event came while the plugin could write")

		director.Set(rogue.Honest)
		works(producer, consumer)
	})
}

func TestAFenceSparesTheBystandersOnBothSides(t *testing.T) {
	t.Parallel()
	source := open(t, "source")
	fenced, director := paused(t, "tcp")
	reader, readersDirector := paused(t, "tcp")

	culprit := fenced.pull(source.offer()).inMidRead()
	ownPull := fenced.pull(open(t, "other").offer()).inMidRead()
	readersPull := reader.pull(fenced.offer()).inMidRead()

	plugin := fenced.plugin()
	rig.Freeze(plugin)
	director.Set(rogue.Honest)
	culprit.cancel()
	culprit.failsAs(host.CodeCancelled, "cancel")
	require.False(t, procfs.Runs(plugin.Pid))

	readersDirector.Set(rogue.Honest)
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
