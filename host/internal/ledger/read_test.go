package ledger

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// failLastRead has the plugin answer the newest read with an error.
func (w *loopback) failLastRead(kind pluginpb.Error_Kind) {
	done := &pluginpb.Done{Id: w.reads[len(w.reads)-1], Error: &pluginpb.Error{Kind: kind}}
	w.report(0, &pluginpb.Report{Kind: &pluginpb.Report_Done{Done: done}})
	w.flush()
}

func TestAConnectionThatWasLostWhileIdleCostsNoPull(t *testing.T) {
	const gone = pluginpb.Error_KIND_PEER_GONE
	used := func(t *testing.T) *loopback {
		w := newLoopback(t, 2)
		w.start(t)
		w.finish(w.reads[0])
		require.ElementsMatch(t, []string{"o=", "p="}, w.codes(t))
		return w
	}
	neverUsed := func(t *testing.T) *loopback {
		w := newLoopback(t, 2)
		require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
		require.NoError(t, w.Hold("p", ticket("k"), time.Minute)) // which is reason enough to dial
		w.flush()
		w.Cancel("p")
		w.flush()
		require.Equal(t, []string{"p=cancelled", "o=abandoned"}, w.codes(t))
		require.Empty(t, w.reads)
		require.Len(t, w.plugins[0].conns, 1)
		return w
	}
	for name, idle := range map[string]func(*testing.T) *loopback{"after a read": used, "after its dial": neverUsed} {
		t.Run(name, func(t *testing.T) {
			w := idle(t)
			w.tamperRequest = func(m *peerpb.Request) { require.False(t, m.GetCheck().GetComplaint()) }
			w.start(t)
			w.failLastRead(gone)
			require.Empty(t, w.codes(t))
			w.finish(w.reads[len(w.reads)-1])
			require.ElementsMatch(t, []string{"o=", "p="}, w.codes(t))
		})
	}

	for name, c := range map[string]struct {
		code string
		fail func(*loopback)
	}{
		"unless the new one is lost too": {core.PeerLost, func(w *loopback) {
			w.failLastRead(gone)
			w.failLastRead(gone)
		}},
		"unless it has carried bytes since": {core.PeerLost, func(w *loopback) {
			w.landed = 1
			w.wait(time.Second)
			w.failLastRead(gone)
		}},
		"unless the error is another": {core.TransportError, func(w *loopback) { w.failLastRead(0) }},
	} {
		t.Run(name, func(t *testing.T) {
			w := used(t)
			w.start(t)
			c.fail(w)
			require.Equal(t, []string{"p=" + c.code, "o=abandoned"}, w.codes(t))
		})
	}
}
