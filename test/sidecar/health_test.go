package sidecar

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func startFaulty(t *testing.T, fault faulty.Fault) (*node, *faulty.Plugin) {
	plugin := faulty.New(t, "tcp", fault)
	return start(t, object{"transports": []object{{"name": "tcp", "path": plugin.Path, "env": plugin.Env}}}), plugin
}

func (n *node) awaitMetric(line string) {
	testkit.Eventually(n.t, line, func() bool {
		_, all := n.get("/metrics")
		return strings.Contains(all, line+"\n")
	})
}

func TestAPluginThatAsksIsRestartedAndFailsNothing(t *testing.T) {
	t.Parallel()
	p := newPausedPair(t, "tcp", start(t, nil))
	old := p.consumer.pids()[0]
	p.plugin.Set(faulty.Unhealthy)
	awaitEnd(t, old)
	p.finish()
	p.consumer.awaitMetric(`kvhaul_plugin_crashes_total{transport="tcp"} 1`)
	assert.Contains(t, fmt.Sprint(p.consumer.logged()), "it asked for a restart: "+faulty.ErrorText)
}

func TestAPluginsCountersOutlastItAndAreBounded(t *testing.T) {
	t.Parallel()
	producer := start(t, nil)
	n, plugin := startFaulty(t, faulty.None)
	for dials := 1; dials <= 2; dials++ {
		move(producer, n, "r")
		n.awaitMetric(fmt.Sprint(`kvhaul_plugin_counter_total{name="dials",transport="tcp"} `, dials))
		require.NoError(t, n.RestartTransport(t.Context(), "tcp"))
	}
	plugin.Set(faulty.ManyCounters)
	testkit.Eventually(t, "32 counters", func() bool {
		_, all := n.get("/metrics")
		return strings.Count(all, "kvhaul_plugin_counter_total{") == 32
	})
}

func TestASourceWhoseReadersAllFailIsRestarted(t *testing.T) {
	t.Parallel()
	producer, plugin := startFaulty(t, faulty.None)
	consumer, old := start(t, nil), producer.pids()[0]
	move(producer, consumer, "before")
	plugin.Set(faulty.StopsServing)
	failed := 0
	testkit.Eventually(t, "a pull to work again", func() bool {
		id := fmt.Sprint("r", failed)
		ok := consumer.pull(id, producer.offer(id)).OK()
		if producer.event(); !ok {
			failed++
		}
		return ok && producer.pids()[0] != old
	})
	assert.LessOrEqual(t, failed, 2, "the third complaint restarts it")
	producer.awaitLog("fencing the tcp plugin")
}

func TestABrokenReaderCostsItsSourceNothing(t *testing.T) {
	t.Parallel()
	producer := start(t, only("tcp"))
	consumer, _ := startFaulty(t, faulty.Fail)
	for range 10 {
		assert.Equal(t, "transport_error", consumer.pull("r", producer.offer("r")).Code)
		producer.event()
	}
	assert.Zero(t, producer.status().Transports[0].Restarts)
}
