package ledger

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
)

func TestAHelloThatTimesOutBehindPayloadIsTriedAgain(t *testing.T) {
	for took, failed := range map[time.Duration]bool{0: true, testStall * 4 / 5: false} {
		w := newLoopback(t, 2)
		w.start(t)
		w.Consumer.LinkDown(w.link, core.PeerLost, "closed")
		w.queue = nil // nothing gets through on the new link
		for w.Clock.Now() < took {
			w.landed++
			w.Clock.Advance(w.Clock.Now() + plugins.MaxPingInterval)
			w.queue = nil
			w.Plugins.Report(0, 1, w.pong(0))
		}
		w.Consumer.LinkDown(w.link, core.PeerLost, "closed")
		assert.Equal(t, failed, w.Book.Requests()[1].Phase == "stopping", "after %s", took)
	}
}

func TestAPauseOfTheHostItselfIsNotBlamedOnOthers(t *testing.T) {
	w := newLoopback(t, 2)
	w.start(t)
	w.Clock.Advance(w.Clock.Now() + testStall/2) // a ping and a heartbeat go out, and then we freeze
	w.Clock.Advance(w.Clock.Now() + 4*testStall)
	w.flush()
	w.finish(w.reads[0])
	assert.Empty(t, w.fences)
	assert.Equal(t, []string{"o=", "p="}, w.codes(t))
}
