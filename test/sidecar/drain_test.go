package sidecar

import (
	"net/http"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func TestDrainAndUndo(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, nil), start(t, nil)
	ticket := producer.offer("live")
	code, _, stderr := producer.run("drain", "--wait", "10ms")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "still has 1 offers")
	_, err := producer.Offer(t.Context(), api.Offer{ID: "new", Blocks: sourceBlocks, Tokens: tokens})
	assert.Equal(t, api.Shutdown, api.Code(err))
	ready, _ := producer.get("/readyz")
	assert.Equal(t, http.StatusServiceUnavailable, ready)

	assert.True(t, consumer.pull("live", ticket).OK())
	assert.True(t, producer.event().OK())
	_, stdout, _ := producer.run("drain", "--wait", "1m")
	assert.Equal(t, "draining, with 0 offers, 0 holds, 0 pulls\n", stdout)
	_, stdout, _ = producer.run("drain", "--undo")
	assert.Contains(t, stdout, "serving")
	move(producer, consumer, "again")

	producer.signal(syscall.SIGTERM)
	producer.exitCode()
	testkit.Eventually(t, "the link to end", func() bool { return len(consumer.status().Peers) == 0 })
	assertQuiet(consumer)
}

func TestAPeerThatIsShutDownIsNotSaidToHaveCrashed(t *testing.T) {
	t.Parallel()
	p := newPausedPair(t, "tcp", start(t, object{"transports": []string{"tcp"}, "timeouts": object{"drain": "0s"}}))
	p.producer.signal(syscall.SIGTERM)
	assert.Regexp(t, "shut down", p.consumer.event().Cause)
	assert.NotRegexp(t, "crash|died", p.consumer.Log())
}
