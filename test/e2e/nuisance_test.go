package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

// windows returns how many of a log's windows, each of 10 s and with limits of its own, may have
// begun since a time.
func windows(since time.Time) int { return 1 + int(time.Since(since)/(10*time.Second)) }

// requireAFew checks that a log has at least one line with text, and at most three in a window.
func requireAFew(t *testing.T, log, text string, since time.Time) {
	t.Helper()
	require.Contains(t, log, text)
	lines := 0
	for line := range strings.Lines(log) {
		if strings.Contains(line, text) {
			lines++
		}
	}
	require.LessOrEqual(t, lines, 3*windows(since), log)
}

func TestANoisyPluginWorksAndTheLogStaysShort(t *testing.T) {
	each(t, []faulty.Fault{faulty.Banner, faulty.OddJSON, faulty.Flood, faulty.EndlessLine}, func(t *testing.T, fault faulty.Fault) {
		began := time.Now()
		producer, consumer := open(t, "producer"), open(t, "consumer", onFaulty(faulty.New(t, "tcp", fault)))
		for range 5 {
			works(producer, consumer)
		}
		testkit.Eventually(t, "the noise is logged", func() bool { return consumer.log() != "" })
		require.Less(t, len(consumer.log()), windows(began)*(64<<10))
	})
}

func TestAPluginsChildIsFencedWithIt(t *testing.T) {
	t.Parallel()
	faults := faulty.New(t, "tcp", faulty.LeaveChild)
	producer, consumer := open(t, "producer"), open(t, "consumer", onFaulty(faults))
	children := procfs.Children(consumer.plugin().Pid)
	require.Len(t, children, 1)

	faults.Set(faulty.Exit)
	consumer.StartPull(producer.StartOffer()).FailsAs(host.CodePluginCrashed, "exit status 0")
	require.False(t, procfs.Runs(children[0]), "a process that holds the arena outlived the event")
	faults.Set(faulty.None)
	works(producer, consumer)
}

func TestAnswersToNoLiveReadAreCountedAndDropped(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer", onFaulty(faulty.New(t, "tcp", faulty.StaleAnswers)))
	for range 3 {
		again := hosttest.NewPrompt()
		again.ID = "used again"
		offer := producer.OfferOf(again)
		consumer.StartPull(offer).EndsOK()
		offer.EndsOK()
	}
	require.Equal(t, 6, consumer.count("kvhaul_late_completions_total"))
}

func TestAPluginsRepeatedErrorIsAFewLines(t *testing.T) {
	t.Parallel()
	began := time.Now()
	producer, consumer := open(t, "producer"), open(t, "consumer", onFaulty(faulty.New(t, "tcp", faulty.RepeatError)))
	works(producer, consumer)
	testkit.Eventually(t, "the error is logged", func() bool { return strings.Contains(consumer.log(), faulty.ErrorText) })
	requireAFew(t, consumer.log(), faulty.ErrorText, began)
}

// This test keeps a core busy, which would starve the others' timeouts if it were parallel.
func TestAHundredThousandFailuresAreAFewLinesAndACounter(t *testing.T) {
	const rounds, each = 20, 5000
	began := time.Now()
	stranger := open(t, "stranger", with(func(c *host.Config) { c.Cache.Model = "another" }))
	tickets := stranger.StartOffer().Tickets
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
	testkit.Eventually(t, "the rest are counted in the log", func() bool { return strings.Contains(log.String(), "repeated log lines were left out") })
	requireAFew(t, log.String(), "incompatible", began)
}
