package ledger

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

func TestARefusedCallChangesNothing(t *testing.T) {
	w := newLoopback(t, 8)
	w.start(t)
	require.NoError(t, w.Hold("h", ticket("other"), time.Minute))
	before := w.Retained()
	pull := func(id string, blocks []int, span layout.Span) error {
		return w.Pull(id, ticket("k"), blocks, span, time.Minute)
	}
	for name, c := range map[string]struct{ err, want error }{
		"live id":                {w.Offer("p", "k2", []int{2}, tokens(4)), core.ErrConflict},
		"live key":               {w.Offer("x", "k", []int{2}, tokens(4)), core.ErrConflict},
		"offer of a written one": {w.Offer("x", "k2", []int{2, 1}, tokens(8)), core.ErrConflict},
		"pull into an offer":     {pull("x", []int{2, 0}, tokens(8)), core.ErrConflict},
		"pull into a pull":       {pull("x", []int{2, 1}, layout.Span{}), core.ErrConflict},
		"second pull of an id":   {pull("p", []int{2}, tokens(4)), core.ErrConflict},
		"hold's other tickets":   {pull("h", []int{2}, tokens(4)), core.ErrConflict},
		"listed twice":           {pull("x", []int{2, 3, 2}, tokens(4)), core.ErrInvalid},
		"past the cache":         {pull("x", []int{2, 8}, tokens(4)), core.ErrInvalid},
		"below -1":               {pull("x", []int{-2, 2}, layout.Span{Skip: 4, End: 8}), core.ErrInvalid},
		"-1 where tokens go":     {pull("x", []int{-1, 2}, layout.Span{Skip: 3, End: 8}), core.ErrInvalid},
		"too few blocks":         {pull("x", []int{2}, tokens(5)), core.ErrInvalid},
		"skip past the end":      {pull("x", []int{2, 3}, layout.Span{Skip: 5, End: 4}), core.ErrInvalid},
		"negative skip":          {pull("x", []int{2}, layout.Span{Skip: -1}), core.ErrInvalid},
		"negative tokens":        {pull("x", []int{2}, tokens(-1)), core.ErrInvalid},
		"offer of nothing":       {w.Offer("x", "k2", nil, tokens(0)), core.ErrInvalid},
		"unissued event":         {w.Acknowledge(1), core.ErrInvalid},
	} {
		assert.ErrorIs(t, c.err, c.want, name)
	}
	assert.Equal(t, before, w.Retained())
	assert.NoError(t, w.Offer("x", "k2", []int{0, 2, 3}, tokens(12)), "offers may share blocks")
}

func TestAnIDIsLiveUntilItsEventIsAcknowledged(t *testing.T) {
	w := newLoopback(t, 1)
	for i := range core.MaxLive {
		id := fmt.Sprint(i)
		require.NoError(t, w.Offer(id, id, []int{0}, tokens(1)))
		w.Cancel(id)
	}
	assert.ErrorIs(t, w.Offer("0", "k", []int{0}, tokens(1)), core.ErrConflict)
	assert.ErrorIs(t, w.Offer("new", "k", []int{0}, tokens(1)), core.ErrBusy)
	require.NoError(t, w.Acknowledge(1))
	assert.NoError(t, w.Offer("0", "k", []int{0}, tokens(1)))
	assert.Len(t, w.events(), core.MaxLive-1)
}

func TestIdlePeersMakeRoomAndBusyOnesDoNot(t *testing.T) {
	w := newLoopback(t, 1)
	hold := func(i int) error {
		return w.Hold(fmt.Sprint(i), []consumer.Ticket{{Address: fmt.Sprint("peer:", i), Key: "k"}}, time.Minute)
	}
	for i := range core.MaxPeers {
		require.NoError(t, hold(i))
	}
	assert.ErrorIs(t, hold(core.MaxPeers), core.ErrBusy)
	w.Cancel("7")
	assert.NoError(t, hold(core.MaxPeers))
	assert.Len(t, w.links, core.MaxPeers)
}

func TestAPullWithoutTokensReportsTheBlocksThatItWasToWrite(t *testing.T) {
	w := newLoopback(t, 8)
	require.NoError(t, w.Offer("o", "k", []int{0, 1}, tokens(8)))
	require.NoError(t, w.Pull("p", ticket("k"), []int{2, 3, 4}, layout.Span{Skip: 5}, time.Minute))
	assert.ErrorIs(t, w.Offer("x", "k2", []int{4}, tokens(1)), core.ErrConflict, "the spare block is reserved")
	assert.NoError(t, w.Offer("x", "k2", []int{2}, tokens(1)), "the skipped block is not")
	w.flush()
	w.Cancel("p")
	w.finish(w.reads[0])
	assert.Equal(t, []core.InvalidBlocks{{Blocks: []uint32{3}}}, w.events()[1].Invalid)
}

func TestTokensThatTheOfferOrTheBlocksDoNotCover(t *testing.T) {
	for name, c := range map[string]struct {
		blocks []int
		span   layout.Span
	}{
		"past the offer":       {[]int{3, 4, 5, 6}, layout.Span{Skip: 4, End: 13}},
		"before the offer":     {[]int{3, 4, 5}, layout.Span{Skip: 3, End: 12}},
		"too few blocks":       {[]int{3, 4}, layout.Span{Skip: 4}},
		"a hole in the blocks": {[]int{3, 4, -1, 6}, layout.Span{Skip: 4}},
	} {
		w := newLoopback(t, 8)
		require.NoError(t, w.Offer("o", "k", []int{-1, 1, 2}, layout.Span{Skip: 4, End: 12}))
		require.NoError(t, w.Pull("p", ticket("k"), c.blocks, c.span, time.Minute))
		w.flush()
		assert.Equal(t, []string{"p=incompatible", "o=abandoned"}, w.codes(t), name)
		assert.Empty(t, w.reads, name)
	}
}

func TestABlockTableOutsideTheProducersCacheIsNotRead(t *testing.T) {
	for _, blocks := range [][]uint32{{8}, {}, {0, 1}} {
		w := newLoopback(t, 8)
		w.tamper = func(m *peerpb.Reply) {
			if c := m.GetClaimed(); c != nil {
				c.Tables[0].Blocks = blocks
			}
		}
		w.start(t)
		assert.Contains(t, w.codes(t), "p=incompatible")
		assert.Empty(t, w.reads)
	}
}

func TestARepeatedConfirmGetsTheSameAnswerForOneLeaseTime(t *testing.T) {
	w := newLoopback(t, 2)
	w.start(t)
	w.finish(w.reads[0])
	require.Equal(t, []string{"o=", "p="}, w.codes(t))

	confirm := func(key string, lease uint64) peerpb.Confirmed_Verdict {
		w.tamper = func(m *peerpb.Reply) { w.replies = append(w.replies, m) }
		w.Producer.Request(w.link, &peerpb.Request{Kind: &peerpb.Request_Confirm{
			Confirm: &peerpb.Confirm{Ref: &peerpb.Ref{Key: key, Claim: w.claim.Ref.Claim}, Lease: lease},
		}})
		return w.replies[len(w.replies)-1].GetConfirmed().Verdict
	}
	w.wait(testLease - time.Second)
	assert.Equal(t, peerpb.Confirmed_VERDICT_HELD, confirm("k", w.lease))
	assert.Equal(t, peerpb.Confirmed_VERDICT_MISSING, confirm("unknown", w.lease))
	assert.Equal(t, peerpb.Confirmed_VERDICT_MISSING, confirm("k", w.lease+1))
	w.wait(2 * time.Second)
	assert.Equal(t, peerpb.Confirmed_VERDICT_MISSING, confirm("k", w.lease))
	assert.Zero(t, w.Retained())
}

func TestAnAbandonOutlivesARefusedAttemptThatBeganBeforeItsPull(t *testing.T) {
	w := newLoopback(t, 2)
	refuse := func() {
		w.queue = nil
		w.Consumer.LinkDown(w.link, core.PeerLost, "refused")
	}
	cancelEarly := func() {
		require.NoError(t, w.Hold("older", ticket("other"), time.Minute))
		require.NoError(t, w.Pull("p", ticket("k"), []int{1}, tokens(4), time.Minute))
		w.Cancel("p")
		refuse()
	}
	cancelEarly()
	require.Len(t, w.links, 1)
	refuse()
	require.Empty(t, w.links, "it gets one attempt of its own and no more")
	w.codes(t)

	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	cancelEarly()
	w.flush()
	assert.Equal(t, []string{"p=cancelled", "older=peer_lost", "o=abandoned"}, w.codes(t))
}

func TestAKeyOfferedAgainDoesNotConfirmTheOldRead(t *testing.T) {
	w := newLoopback(t, 3)
	w.start(t)
	w.Cancel("o")
	require.NoError(t, w.Offer("o2", "k", []int{2}, tokens(4)))
	// Even a repeat of the old claim, which takes the new offer's share, must not help.
	w.claim.Lease = w.lease
	w.Producer.Request(w.link, &peerpb.Request{Kind: &peerpb.Request_Claim{Claim: w.claim}})
	w.finish(w.reads[0])
	assert.Equal(t, []string{"o=cancelled", "p=lease_expired"}, w.codes(t))
}

func TestALateCompletionDoesNotEndTheNextRequestWithThatID(t *testing.T) {
	w := newLoopback(t, 2)
	w.start(t)
	w.Cancel("p")
	w.finish(w.reads[0])
	require.Equal(t, []string{"o=abandoned", "p=cancelled"}, w.codes(t))

	w.start(t)
	late := w.late
	w.finish(w.reads[0])
	assert.Equal(t, late+1, w.late)
	assert.Empty(t, w.codes(t))
}

func TestAnUnansweredCancelEndsOnlyWithTheFence(t *testing.T) {
	for unfenced, want := range map[bool]string{false: "p=cancelled", true: "p=unfenced"} {
		w := newLoopback(t, 2)
		w.start(t)
		w.Cancel("p")
		w.wait(plugins.CancelGrace - time.Millisecond)
		require.Empty(t, w.fences)
		w.wait(time.Minute)
		require.Len(t, w.fences, 1)
		require.Equal(t, []string{"o=abandoned"}, w.codes(t))

		w.Plugins.Down(0, "died", unfenced)
		assert.Equal(t, []string{want}, w.codes(t))
		err := w.Pull("next", ticket("k"), []int{1}, tokens(4), time.Minute)
		assert.Equal(t, unfenced, err != nil, "blocks that may still be written stay reserved: %v", err)
	}
}

func TestABacklogWaitsItsTurnButASmallPullDoesNot(t *testing.T) {
	const large = consumer.DefaultWindow / 2 // and counts as a quarter
	w := newLoopback(t, 6*large+1)
	blocks := make([]int, 6*large+1)
	for i := range blocks {
		blocks[i] = i
	}
	for i, n := range []int{large, large, large, large, large, 1} {
		id := fmt.Sprint(i)
		require.NoError(t, w.Offer("o"+id, id, blocks[:n], tokens(4*n)))
		require.NoError(t, w.Pull("p"+id, ticket(id), blocks[(i+1)*large:][:n], tokens(4*n), time.Minute))
		w.flush()
	}
	require.Len(t, w.reads, 5)
	w.finish(w.reads[4])
	assert.Equal(t, []string{"o5=", "p5="}, w.codes(t))
	require.Len(t, w.reads, 5)
	w.finish(w.reads[0])
	assert.Len(t, w.reads, 6)
}

func TestTheChecksumOfAnEndedRequestIsDropped(t *testing.T) {
	for _, id := range []string{"p", "o"} {
		w := newLoopback(t, 2)
		w.Config.Checksum = true
		w.start(t)
		w.finish(w.reads[0])
		if id == "o" { // the producer sums after the consumer
			job := slices.Collect(maps.Keys(w.checksumming))[0]
			delete(w.checksumming, job)
			w.Checksums.Done(job, 0)
			w.flush()
		}
		require.Len(t, w.checksumming, 1, id)
		w.Cancel(id)
		assert.Empty(t, w.checksumming, id)
	}
}

func TestAnIdleConsumerMakesRoomForANewOne(t *testing.T) {
	w := newLoopback(t, 2)
	const idle = 1 << 32
	for id := range uint64(core.MaxPeers) {
		w.Producer.Connected(idle + id)
	}
	w.Clock.Advance(time.Second)
	w.Producer.Request(idle, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: w.Config.Hello()}})
	w.start(t)
	assert.Len(t, w.reads, 1)
	assert.Len(t, w.dismissed, 1)
	assert.NotContains(t, w.dismissed, uint64(idle))
}

func TestADialThatCrashesThePluginGivesWayToTheNextTransport(t *testing.T) {
	w := newLoopback(t, 2, "next")
	w.ignoreDials = true
	// The producer here is the same ledger, whose plugin must not seem to restart with ours.
	w.tamper = func(m *peerpb.Reply) {
		if m.GetWelcome() == nil && m.GetClaimed() == nil {
			m.Kind = &peerpb.Reply_Renewed{Renewed: &peerpb.Renewed{}}
		}
	}
	w.start(t)
	for range 2 {
		w.Plugins.Down(0, "died", false)
		w.up(0)
		w.flush()
	}
	require.Equal(t, []string{"p=plugin_crashed", "o=abandoned"}, w.codes(t))
	w.start(t)
	assert.Equal(t, 1, w.plugins[1].reads)
	assert.Empty(t, w.plugins[0].conns)

	w.ignoreDials = false
	w.wait(6 * testStall)
	require.NoError(t, w.Consumer.Probe(address, func(consumer.Outcome) {}))
	w.flush()
	assert.Len(t, w.plugins[0].conns, 1, "it is tried again later")
}

func TestDrainingStillTakesThePullOfAHold(t *testing.T) {
	w := newLoopback(t, 3)
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Hold("p", ticket("k"), time.Hour))
	w.wait(3 * testLease)
	w.BeginClosing()
	assert.ErrorIs(t, w.Pull("new", ticket("k"), []int{2}, tokens(4), time.Minute), core.ErrShutdown)
	require.NoError(t, w.Pull("p", ticket("k"), []int{1}, tokens(4), time.Minute))
	w.flush()
	w.finish(w.reads[0])
	assert.Equal(t, []string{"o=", "p="}, w.codes(t))
}

// BenchmarkRequest is the ledger's work for an offer and its pull, both sides together, while
// other requests are live: half are offers, and the rest holds and pulls that are being read.
func BenchmarkRequest(b *testing.B) {
	for _, live := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprint("live=", live), func(b *testing.B) {
			w := newLoopback(b, 2+live)
			for i := range live / 2 {
				id := fmt.Sprint(i)
				require.NoError(b, w.Offer("o"+id, id, []int{0}, tokens(4)))
				if i%2 == 0 {
					require.NoError(b, w.Hold("p"+id, ticket(id), time.Hour))
				} else {
					require.NoError(b, w.Pull("p"+id, ticket(id), []int{2 + i}, tokens(4), time.Hour))
				}
			}
			w.flush()
			b.ReportAllocs()
			for b.Loop() {
				w.reads = w.reads[:0]
				if w.Offer("o", "k", []int{0}, tokens(4)) != nil || w.Pull("p", ticket("k"), []int{1}, tokens(4), time.Minute) != nil {
					b.Fatal("refused")
				}
				w.flush()
				w.finish(w.reads[0])
				if len(w.events()) != 2 || slices.ContainsFunc(w.events(), func(e core.Event) bool { return e.Code != "" }) || w.Acknowledge(w.events()[1].Seq) != nil {
					b.Fatal(w.events())
				}
			}
		})
	}
}
