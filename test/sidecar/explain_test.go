package sidecar

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func TestARequestIsExplained(t *testing.T) {
	t.Parallel()
	p := newPausedPair(t, "tcp", start(t, only("tcp")))
	pull, offer := p.consumer.requests()[0], p.producer.requests()[0]
	assert.Equal(t, api.Request{
		ID: "caught", Op: "pull", AgeMS: pull.AgeMS, Phase: "reading", Peers: []string{p.producer.Address}, Transport: "tcp", Bytes: pull.Bytes, TotalBytes: 61440,
	}, pull)
	assert.Equal(t, []string{"claimed", p.consumer.status().Name}, append([]string{offer.Phase}, offer.Peers...))
	testkit.Eventually(t, "the pull to age, and its bytes to show", func() bool {
		r := p.consumer.requests()[0]
		return r.AgeMS >= pull.AgeMS+200 && r.Bytes > 0
	})
	_, table, _ := p.consumer.run("requests")
	assert.Regexp(t, `(?m)^caught +pull +[\d.]+m?s +reading +127.0.0.1:\d+ +tcp +.* of 60 KiB$`, table)

	event := p.finish()
	assert.Equal(t, []string{p.producer.Address}, event.Peers)
	ms := event.MS
	assert.GreaterOrEqual(t, ms.Read, 200.0)
	assert.Positive(t, min(ms.Wait, ms.Confirm))
	assert.InDelta(t, ms.Total, ms.Wait+ms.Read+ms.Confirm, 0.01)

	ticket := p.producer.offer("part")
	require.NoError(t, p.consumer.Pull(t.Context(), api.Pull{ID: "part", Tickets: []api.Ticket{ticket}, Blocks: targetBlocks, SkipTokens: 30}))
	p.producer.event()
	_, metrics := p.producer.get("/metrics")
	assert.Contains(t, metrics, fmt.Sprintf("kvhaul_served_bytes_total %d\n", 61440+61440/4))
	assert.Contains(t, metrics, `kvhaul_requests_total{code="unfenced",op="pull",status="failed"} 0`)
}
