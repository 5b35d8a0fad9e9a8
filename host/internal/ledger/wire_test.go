package ledger

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/producer"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// FuzzPeerMessages replaces one message of a request's exchange. Whatever it then says, the offer and
// the pull must each end once, and nothing may be left of them.
func FuzzPeerMessages(f *testing.F) {
	for _, grouped := range []bool{false, true} {
		var turn uint8
		codes := exchange(f, grouped, func(m proto.Message) {
			if turn == 16 { // the rest are renewals
				return
			}
			data, err := proto.Marshal(m)
			require.NoError(f, err)
			f.Add(grouped, turn, data)
			turn++
		})
		require.ElementsMatch(f, []string{"o=", "p="}, codes)
	}
	f.Fuzz(func(t *testing.T, grouped bool, turn uint8, data []byte) {
		left := int(turn)
		codes := exchange(t, grouped, func(m proto.Message) {
			if left--; left == -1 && proto.Unmarshal(data, m) != nil {
				t.Skip("gRPC would not deliver it")
			}
		})
		require.Len(t, codes, 2)
		require.NotEqual(t, codes[0][0], codes[1][0])
	})
}

// exchange pulls an offer that grows once, shows every message to edit, and returns the events.
func exchange(t testing.TB, grouped bool, edit func(proto.Message)) []string {
	groups := []layout.GroupSpec{testGroup(layout.DefaultGroup, 8)}
	if grouped {
		groups = append(groups, testGroup("window", 8))
	}
	extents := func(end int, blocks ...int) (all []core.Extent) {
		for _, g := range groups {
			all = append(all, core.Extent{Group: g.Name, Blocks: blocks, Span: tokens(end)})
		}
		return all
	}
	w := loopbackOf(t, groups)
	w.tamper = func(m *peerpb.Reply) { edit(m) }
	w.tamperRequest = func(m *peerpb.Request) { edit(m) }
	read := func() {
		for w.flush(); len(w.reads) > 0; w.reads = w.reads[1:] {
			w.finish(w.reads[0])
		}
		for job := range w.checksumming {
			delete(w.checksumming, job)
			w.Checksums.Done(job, 0)
		}
	}
	require.NoError(t, w.Producer.Offer(core.Anyone, "o", "k", extents(4, 0), producer.Options{Open: true}))
	require.NoError(t, w.Consumer.Pull(core.Anyone, "p", ticket("k"), extents(8, 2, 3), consumer.Options{Timeout: testLease}))
	read()
	_ = w.Producer.Extend(core.Anyone, "o", "k", extents(8, 0, 1), producer.Options{}) // the offer may have ended
	wait := func() {
		for end := w.Clock.Now() + 3*testLease; w.Clock.Now() < end; read() {
			w.Clock.Advance(w.Clock.Now() + testStall/10)
		}
	}
	wait()
	codes := w.codes(t)
	wait()
	require.Zero(t, w.Retained(), codes)
	return codes
}
