package ledger

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

const (
	testStall = 5 * time.Second
	testLease = 30 * time.Second
	address   = "self:1"
)

// A loopback is one ledger that pulls from itself. What it sends arrives at the next flush, and its
// plugin answers everything but reads, which the test finishes. Package sim has the hard cases.
type loopback struct {
	*Ledger
	queue         []func()
	reads         []uint64
	replies       []*peerpb.Reply
	fences        []Fence
	late          int
	checksumming  map[uint64]bool
	ignoreDials   bool // the first plugin answers no dial
	tamper        func(*peerpb.Reply)
	tamperRequest func(*peerpb.Request)
}

func testGroup(name string, blocks int) layout.GroupSpec {
	return layout.GroupSpec{
		Name: name, DType: "int8", Layers: 2, KVHeads: 1, Vectors: 2, HeadSize: 4, Blocks: blocks, BlockSize: 4, Order: layout.Axes,
	}
}

func newLoopback(t testing.TB, blocks int, otherTransports ...string) *loopback {
	return loopbackOf(t, []layout.GroupSpec{testGroup(layout.DefaultGroup, blocks)}, otherTransports...)
}

func loopbackOf(t testing.TB, groups []layout.GroupSpec, otherTransports ...string) *loopback {
	g, problems := layout.New(layout.Spec{Model: "m", TPSize: 1, PPSize: 1, Groups: groups})
	require.Empty(t, problems)
	w := &loopback{checksumming: map[uint64]bool{}}
	w.Ledger = New(Config{
		Settings:    Settings{Name: "self", Stall: testStall, Lease: testLease, Pull: time.Minute, Attempts: 1},
		Incarnation: "i", Cache: g, Window: DefaultWindow,
	}, w)
	slots := []Slot{{0, "t"}}
	for _, name := range otherTransports {
		slots = append(slots, Slot{len(slots), name})
	}
	w.SetTransports(slots)
	for _, s := range slots {
		w.PluginUp(s.ID, PluginInfo{})
	}
	return w
}

// These are the calls of an engine that has not attached and names no groups.

func (w *loopback) Offer(id, key string, blocks []int, span layout.Span) error {
	return w.Ledger.Offer(Anyone, id, key, []Extent{{Blocks: blocks, Span: span}}, false)
}

func (w *loopback) Hold(id string, tickets []Ticket, timeout time.Duration) error {
	return w.Ledger.Hold(Anyone, id, tickets, Patience{Timeout: timeout})
}

func (w *loopback) Pull(id string, tickets []Ticket, blocks []int, span layout.Span, timeout time.Duration) error {
	return w.Ledger.Pull(Anyone, id, tickets, []Extent{{Blocks: blocks, Span: span}}, Patience{Timeout: timeout})
}

func (w *loopback) Cancel(id string)             { w.Ledger.Cancel(Anyone, id) }
func (w *loopback) Acknowledge(seq uint64) error { return w.Ledger.Acknowledge(Anyone, seq) }

func (w *loopback) later(f func()) { w.queue = append(w.queue, f) }

func (w *loopback) flush() {
	for i := 0; i < len(w.queue); i++ {
		w.queue[i]()
	}
	w.queue = w.queue[:0]
}

func (w *loopback) wait(d time.Duration) {
	for end := w.now + d; w.now < end; w.flush() {
		w.Advance(min(w.now+100*time.Millisecond, end))
	}
}

func (w *loopback) Connect(link uint64, _ string) { w.later(func() { w.ConsumerConnected(link) }) }
func (w *loopback) Send(link uint64, m *peerpb.Request) {
	if w.tamperRequest != nil {
		w.tamperRequest(m)
	}
	w.later(func() { w.ConsumerRequest(link, m) })
}
func (w *loopback) Disconnect(link uint64) { w.later(func() { w.ConsumerDisconnected(link) }) }
func (w *loopback) DisconnectConsumer(link uint64) {
	w.later(func() { w.LinkDown(link, PeerLost, "dismissed") })
}
func (w *loopback) Fence(_ int, f Fence) { w.fences = append(w.fences, f) }
func (w *loopback) LateCompletion()      { w.late++ }

func (w *loopback) Checksum(job uint64, _ []layout.Selection) {
	w.checksumming[job] = true
}
func (w *loopback) DropChecksum(job uint64) { delete(w.checksumming, job) }

func (*loopback) Ended(Event)                     {}
func (*loopback) FellBack(_, _, _ string, _ bool) {}
func (*loopback) Bypassed(string)                 {}
func (*loopback) Release(int)                     {}

func (w *loopback) Reply(link uint64, m *peerpb.Reply) {
	if w.tamper != nil {
		w.tamper(m)
	}
	w.later(func() { w.LinkReply(link, m) })
}

func (w *loopback) report(transport int, r *pluginpb.Report) {
	epoch := w.slots[transport].epoch
	w.later(func() { w.PluginReport(transport, epoch, r) })
}

func (w *loopback) Command(transport int, c *pluginpb.Command) {
	switch m := c.Kind.(type) {
	case *pluginpb.Command_Dial:
		if transport > 0 || !w.ignoreDials {
			w.report(transport, &pluginpb.Report{Kind: &pluginpb.Report_Dialed{Dialed: &pluginpb.Dialed{Conn: m.Dial.Conn}}})
		}
	case *pluginpb.Command_Ping:
		w.report(transport, &pluginpb.Report{Kind: &pluginpb.Report_Pong{Pong: &pluginpb.Pong{Seq: m.Ping.Seq}}})
	case *pluginpb.Command_Read:
		w.reads = append(w.reads, m.Read.Id)
	}
}

func (w *loopback) finish(read uint64) {
	w.report(0, &pluginpb.Report{Kind: &pluginpb.Report_Done{Done: &pluginpb.Done{Id: read}}})
	w.flush()
}

// codes takes the events, as id=code.
func (w *loopback) codes(t testing.TB) (codes []string) {
	for _, e := range w.anyone.events {
		codes = append(codes, e.ID+"="+e.Code)
	}
	require.NoError(t, w.Acknowledge(w.anyone.lastSeq))
	return codes
}

func ticket(key string) []Ticket { return []Ticket{{Address: address, Key: key, Incarnation: "i"}} }

func tokens(n int) layout.Span { return layout.Span{End: n} }

// start offers block 0 as "o" and pulls it into block 1 as "p", up to the read.
func (w *loopback) start(t *testing.T) {
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Pull("p", ticket("k"), []int{1}, tokens(4), time.Minute))
	w.flush()
}

func TestARefusedCallChangesNothing(t *testing.T) {
	w := newLoopback(t, 8)
	w.start(t)
	require.NoError(t, w.Hold("h", ticket("other"), time.Minute))
	before := w.Retained()
	pull := func(id string, blocks []int, span layout.Span) error {
		return w.Pull(id, ticket("k"), blocks, span, time.Minute)
	}
	for name, c := range map[string]struct{ err, want error }{
		"live id":                {w.Offer("p", "k2", []int{2}, tokens(4)), ErrConflict},
		"live key":               {w.Offer("x", "k", []int{2}, tokens(4)), ErrConflict},
		"offer of a written one": {w.Offer("x", "k2", []int{2, 1}, tokens(8)), ErrConflict},
		"pull into an offer":     {pull("x", []int{2, 0}, tokens(8)), ErrConflict},
		"pull into a pull":       {pull("x", []int{2, 1}, layout.Span{}), ErrConflict},
		"second pull of an id":   {pull("p", []int{2}, tokens(4)), ErrConflict},
		"hold's other tickets":   {pull("h", []int{2}, tokens(4)), ErrConflict},
		"listed twice":           {pull("x", []int{2, 3, 2}, tokens(4)), ErrInvalid},
		"past the cache":         {pull("x", []int{2, 8}, tokens(4)), ErrInvalid},
		"below -1":               {pull("x", []int{-2, 2}, layout.Span{Skip: 4, End: 8}), ErrInvalid},
		"-1 where tokens go":     {pull("x", []int{-1, 2}, layout.Span{Skip: 3, End: 8}), ErrInvalid},
		"too few blocks":         {pull("x", []int{2}, tokens(5)), ErrInvalid},
		"skip past the end":      {pull("x", []int{2, 3}, layout.Span{Skip: 5, End: 4}), ErrInvalid},
		"negative skip":          {pull("x", []int{2}, layout.Span{Skip: -1}), ErrInvalid},
		"negative tokens":        {pull("x", []int{2}, tokens(-1)), ErrInvalid},
		"offer of nothing":       {w.Offer("x", "k2", nil, tokens(0)), ErrInvalid},
		"unissued event":         {w.Acknowledge(1), ErrInvalid},
	} {
		assert.ErrorIs(t, c.err, c.want, name)
	}
	assert.Equal(t, before, w.Retained())
	assert.NoError(t, w.Offer("x", "k2", []int{0, 2, 3}, tokens(12)), "offers may share blocks")
}

func TestAnIDIsLiveUntilItsEventIsAcknowledged(t *testing.T) {
	w := newLoopback(t, 1)
	for i := range MaxLive {
		id := fmt.Sprint(i)
		require.NoError(t, w.Offer(id, id, []int{0}, tokens(1)))
		w.Cancel(id)
	}
	assert.ErrorIs(t, w.Offer("0", "k", []int{0}, tokens(1)), ErrConflict)
	assert.ErrorIs(t, w.Offer("new", "k", []int{0}, tokens(1)), ErrBusy)
	require.NoError(t, w.Acknowledge(1))
	assert.NoError(t, w.Offer("0", "k", []int{0}, tokens(1)))
	assert.Len(t, w.anyone.events, MaxLive-1)
}

func TestIdlePeersMakeRoomAndBusyOnesDoNot(t *testing.T) {
	w := newLoopback(t, 1)
	hold := func(i int) error {
		return w.Hold(fmt.Sprint(i), []Ticket{{Address: fmt.Sprint("peer:", i), Key: "k"}}, time.Minute)
	}
	for i := range MaxPeers {
		require.NoError(t, hold(i))
	}
	assert.ErrorIs(t, hold(MaxPeers), ErrBusy)
	w.Cancel("7")
	assert.NoError(t, hold(MaxPeers))
	assert.Len(t, w.peers, MaxPeers)
}

func TestAPullWithoutTokensReportsTheBlocksThatItWasToWrite(t *testing.T) {
	w := newLoopback(t, 8)
	require.NoError(t, w.Offer("o", "k", []int{0, 1}, tokens(8)))
	require.NoError(t, w.Pull("p", ticket("k"), []int{2, 3, 4}, layout.Span{Skip: 5}, time.Minute))
	assert.ErrorIs(t, w.Offer("x", "k2", []int{4}, tokens(1)), ErrConflict, "the spare block is reserved")
	assert.NoError(t, w.Offer("x", "k2", []int{2}, tokens(1)), "the skipped block is not")
	w.flush()
	w.Cancel("p")
	w.finish(w.reads[0])
	assert.Equal(t, []InvalidBlocks{{Blocks: []uint32{3}}}, w.anyone.events[1].Invalid)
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
	s := w.anyone.ids["p"].pull.sources[0]
	w.finish(w.reads[0])
	require.Equal(t, []string{"o=", "p="}, w.codes(t))

	confirm := func(key string, lease uint64) peerpb.Confirmed_Verdict {
		w.tamper = func(m *peerpb.Reply) { w.replies = append(w.replies, m) }
		w.ConsumerRequest(s.peer.link, &peerpb.Request{Kind: &peerpb.Request_Confirm{
			Confirm: &peerpb.Confirm{Ref: &peerpb.Ref{Key: key, Claim: s.claim}, Lease: lease},
		}})
		return w.replies[len(w.replies)-1].GetConfirmed().Verdict
	}
	w.wait(testLease - time.Second)
	assert.Equal(t, peerpb.Confirmed_VERDICT_HELD, confirm("k", s.lease))
	assert.Equal(t, peerpb.Confirmed_VERDICT_MISSING, confirm("unknown", s.lease))
	assert.Equal(t, peerpb.Confirmed_VERDICT_MISSING, confirm("k", s.lease+1))
	w.wait(2 * time.Second)
	assert.Equal(t, peerpb.Confirmed_VERDICT_MISSING, confirm("k", s.lease))
	assert.Zero(t, w.Retained())
}

func TestAnAbandonOutlivesARefusedAttemptThatBeganBeforeItsPull(t *testing.T) {
	w := newLoopback(t, 2)
	refuse := func() {
		w.queue = nil
		w.LinkDown(w.peers[address].link, PeerLost, "refused")
	}
	cancelEarly := func() {
		require.NoError(t, w.Hold("older", ticket("other"), time.Minute))
		require.NoError(t, w.Pull("p", ticket("k"), []int{1}, tokens(4), time.Minute))
		w.Cancel("p")
		refuse()
	}
	cancelEarly()
	require.Contains(t, w.peers, address)
	refuse()
	require.Empty(t, w.peers, "it gets one attempt of its own and no more")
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
	s := w.anyone.ids["p"].pull.sources[0]
	w.ConsumerRequest(s.peer.link, &peerpb.Request{Kind: &peerpb.Request_Claim{Claim: w.claimOf(s)}})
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
		w.wait(CancelGrace - time.Millisecond)
		require.Empty(t, w.fences)
		w.wait(time.Minute)
		require.Len(t, w.fences, 1)
		require.Equal(t, []string{"o=abandoned"}, w.codes(t))

		w.PluginDown(0, "died", unfenced)
		assert.Equal(t, []string{want}, w.codes(t))
		err := w.Pull("next", ticket("k"), []int{1}, tokens(4), time.Minute)
		assert.Equal(t, unfenced, err != nil, "blocks that may still be written stay reserved: %v", err)
	}
}

func TestAPauseOfTheHostItselfIsNotBlamedOnOthers(t *testing.T) {
	w := newLoopback(t, 2)
	w.start(t)
	w.Advance(w.now + testStall/2) // a ping and a heartbeat go out, and then we freeze
	w.Advance(w.now + 4*testStall)
	w.flush()
	w.finish(w.reads[0])
	assert.Empty(t, w.fences)
	assert.Equal(t, []string{"o=", "p="}, w.codes(t))
}

func TestABacklogWaitsItsTurnButASmallPullDoesNot(t *testing.T) {
	const large = DefaultWindow / 2 // and counts as a quarter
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
		w.cfg.Checksum = true
		w.start(t)
		w.finish(w.reads[0])
		if id == "o" { // the producer sums after the consumer
			job := w.anyone.ids["p"].pull.sources[0].checksumJob
			delete(w.checksumming, job)
			w.ChecksumDone(job, 0)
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
	for id := range uint64(MaxPeers) {
		w.ConsumerConnected(idle + id)
	}
	w.Advance(time.Second)
	w.ConsumerRequest(idle, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: w.hello}})
	w.start(t)
	assert.Len(t, w.reads, 1)
	assert.Len(t, w.consumers, MaxPeers)
	assert.Contains(t, w.consumers, uint64(idle))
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
		w.PluginDown(0, "died", false)
		w.PluginUp(0, PluginInfo{})
		w.flush()
	}
	require.Equal(t, []string{"p=plugin_crashed", "o=abandoned"}, w.codes(t))
	w.start(t)
	assert.Len(t, w.plugins[1].reads, 1)
	assert.Empty(t, w.plugins[0].conns)

	w.ignoreDials = false
	w.wait(redialStalls * testStall)
	require.NoError(t, w.Probe(address, func(Event) {}))
	w.flush()
	assert.Len(t, w.plugins[0].conns, 1, "it is tried again later")
}

func TestDrainingStillTakesThePullOfAHold(t *testing.T) {
	w := newLoopback(t, 3)
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Hold("p", ticket("k"), time.Hour))
	w.wait(3 * testLease)
	w.Drain()
	assert.ErrorIs(t, w.Pull("new", ticket("k"), []int{2}, tokens(4), time.Minute), ErrShutdown)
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
				if len(w.anyone.events) != 2 || slices.ContainsFunc(w.anyone.events, func(e Event) bool { return e.Code != "" }) || w.Acknowledge(w.anyone.lastSeq) != nil {
					b.Fatal(w.anyone.events)
				}
			}
		})
	}
}
