package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/procfs"
	"github.com/kvhaul/kvhaul/internal/rogue"
	"github.com/kvhaul/kvhaul/internal/testkit"
)

func TestANoisyPluginWorksAndTheLogStaysShort(t *testing.T) {
	each(t, []rogue.Mode{rogue.Banner, rogue.OddJSON, rogue.Flood, rogue.EndlessLine}, func(t *testing.T, mode rogue.Mode) {
		producer, consumer := open(t, "producer"), open(t, "consumer", directed(rogue.New(t, "tcp", mode)))
		for range 5 {
			works(producer, consumer)
		}
		testkit.Eventually(t, "the noise is logged", func() bool { return consumer.log() != "" })
		require.Less(t, len(consumer.log()), 64<<10)
	})
}

func TestAPluginsChildIsFencedWithIt(t *testing.T) {
	t.Parallel()
	director := rogue.New(t, "tcp", rogue.LeaveChild)
	producer, consumer := open(t, "producer"), open(t, "consumer", directed(director))
	children := procfs.Children(consumer.plugin().Pid)
	require.Len(t, children, 1)

	director.Set(rogue.Exit)
	consumer.pull(producer.offer()).failsAs(host.CodePluginCrashed, "exit status 0")
	require.False(t, procfs.Runs(children[0]), "a process that holds the arena outlived the event")
	director.Set(rogue.Honest)
	works(producer, consumer)
}

func TestAnswersToNoLiveReadAreCountedAndDropped(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer", directed(rogue.New(t, "tcp", rogue.AnswerTwice)))
	for range 3 {
		again := newPrompt()
		again.id = "used again"
		offer := producer.offerOf(again)
		consumer.pull(offer).endsOK()
		offer.endsOK()
	}
	require.Equal(t, 6, consumer.count("kvhaul_late_completions_total"))
}

func TestAPluginsRepeatedErrorIsAFewLines(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer", directed(rogue.New(t, "tcp", rogue.Nag)))
	works(producer, consumer)
	require.InDelta(t, 10, strings.Count(consumer.log(), rogue.Complaint), 9)
}

// This test keeps a core busy, which would starve the others' timeouts if it were parallel.
func TestAHundredThousandFailuresAreAFewLinesAndACounter(t *testing.T) {
	const rounds, each = 20, 5000
	stranger := open(t, "stranger", with(func(c *host.Config) { c.Cache.Model = "another" }))
	tickets := stranger.offer().tickets
	config, log := configOf(t, "consumer"), &testkit.Transcript{}
	config.Logger = hclog.New(&hclog.LoggerOptions{Output: log})
	h, err := host.Open(t.Context(), config)
	require.NoError(t, err)
	defer h.Close()

	for range rounds {
		for i := range each {
			require.NoError(t, h.Hold(host.Hold{ID: fmt.Sprint(i), Tickets: tickets}))
		}
		for range each {
			e, err := h.Next(t.Context())
			require.NoError(t, err)
			require.Equal(t, host.CodeIncompatible, e.Code, e.Cause)
		}
	}
	require.Equal(t, rounds*each, (&node{t: t, embedded: h}).count("kvhaul_requests_total"))
	require.NoError(t, h.Close())
	require.InDelta(t, 10, strings.Count(log.String(), "incompatible"), 9)
	require.Contains(t, log.String(), "repeated log lines were left out")
}
