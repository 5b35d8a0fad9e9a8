package ledger

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/ledger/producer"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

const (
	testStall = 5 * time.Second
	testLease = 30 * time.Second
	address   = "self:1"
)

// A loopback is one ledger that pulls from itself. What it sends arrives at the next flush, and its
// plugins answer everything but reads, which the test finishes. Package sim has the hard cases.
type loopback struct {
	*Ledger
	queue []func()

	// What the ledger has done.
	plugins      []*fakePlugin
	reads        []uint64
	fences       []plugins.Fence
	late         int
	checksumming map[uint64]bool
	link         uint64          // the newest to a producer
	links        map[uint64]bool // those that are open
	dismissed    []uint64        // consumers' links that it has closed
	claim        *peerpb.Claim   // the last that it sent
	lease        uint64          // the last that it granted

	replies       []*peerpb.Reply // for a tamper function to fill
	landed        uint64          // what pongs say of the newest read
	ignoreDials   bool            // the first plugin answers no dial
	tamper        func(*peerpb.Reply)
	tamperRequest func(*peerpb.Request)
}

// A fakePlugin records what one process of a plugin has been told.
type fakePlugin struct {
	epoch, pinged uint64
	conns         []uint64 // dialed, and not hung up
	reads         int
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
	w := &loopback{checksumming: map[uint64]bool{}, links: map[uint64]bool{}}
	w.Ledger = New(core.Config{
		Settings:    core.Settings{Name: "self", Stall: testStall, Lease: testLease, Pull: time.Minute, Attempts: 1},
		Incarnation: "i", Address: address, Cache: g, Window: consumer.DefaultWindow,
	}, w)
	var order []plugins.Entry
	for i, name := range append([]string{"t"}, otherTransports...) {
		order, w.plugins = append(order, plugins.Entry{ID: plugins.ID(i), Name: name}), append(w.plugins, nil)
	}
	w.Plugins.SetOrder(order)
	for _, e := range order {
		w.up(e.ID)
	}
	return w
}

func (w *loopback) up(id plugins.ID) {
	w.plugins[id] = &fakePlugin{}
	w.plugins[id].epoch = w.Plugins.Up(id, plugins.Info{})
}

// These are the calls of an engine that has not attached and names no groups. A span that ends at 0
// pulls all that was offered.

func (w *loopback) Offer(id, key string, blocks []int, span layout.Span) error {
	return w.Producer.Offer(core.Anyone, id, key, []core.Extent{{Blocks: blocks, Span: span}}, producer.Options{})
}

func (w *loopback) Hold(id string, tickets []consumer.Ticket, timeout time.Duration) error {
	return w.Consumer.Hold(core.Anyone, id, tickets, consumer.Options{Timeout: timeout})
}

func (w *loopback) Pull(id string, tickets []consumer.Ticket, blocks []int, span layout.Span, timeout time.Duration) error {
	return w.Consumer.Pull(core.Anyone, id, tickets, []core.Extent{{Blocks: blocks, Span: span, ToOfferEnd: span.End == 0}}, consumer.Options{Timeout: timeout})
}

func (w *loopback) Cancel(id string)             { w.Book.Cancel(core.Anyone, id) }
func (w *loopback) Acknowledge(seq uint64) error { return w.Book.Acknowledge(core.Anyone, seq) }

func (w *loopback) later(f func()) { w.queue = append(w.queue, f) }

func (w *loopback) flush() {
	for i := 0; i < len(w.queue); i++ {
		w.queue[i]()
	}
	w.queue = w.queue[:0]
}

func (w *loopback) wait(d time.Duration) {
	for end := w.Clock.Now() + d; w.Clock.Now() < end; w.flush() {
		w.Clock.Advance(min(w.Clock.Now()+100*time.Millisecond, end))
	}
}

func (w *loopback) Connect(link uint64, _ string) {
	w.link, w.links[link] = link, true
	w.later(func() { w.Producer.Connected(link) })
}

func (w *loopback) Send(link uint64, m *peerpb.Request) {
	if m.GetClaim() != nil {
		w.claim = m.GetClaim()
	}
	if w.tamperRequest != nil {
		w.tamperRequest(m)
	}
	w.later(func() { w.Producer.Request(link, m) })
}

func (w *loopback) Disconnect(link uint64) {
	delete(w.links, link)
	w.later(func() { w.Producer.Disconnected(link) })
}

func (w *loopback) DisconnectConsumer(link uint64) {
	w.dismissed = append(w.dismissed, link)
	w.later(func() { w.Consumer.LinkDown(link, core.PeerLost, "dismissed") })
}

func (w *loopback) Fence(_ plugins.ID, f plugins.Fence) { w.fences = append(w.fences, f) }
func (w *loopback) LateCompletion()                     { w.late++ }

func (w *loopback) Checksum(job uint64, _ []layout.Selection) {
	w.checksumming[job] = true
}
func (w *loopback) DropChecksum(job uint64) { delete(w.checksumming, job) }

func (*loopback) Ended(core.Event)                {}
func (*loopback) FellBack(_, _, _ string, _ bool) {}
func (*loopback) Bypassed(string)                 {}
func (*loopback) Release(plugins.ID)              {}

func (w *loopback) Reply(link uint64, m *peerpb.Reply) {
	if m.GetClaimed() != nil {
		w.lease = m.GetClaimed().Lease
	}
	if w.tamper != nil {
		w.tamper(m)
	}
	w.later(func() { w.Consumer.LinkReply(link, m) })
}

func (w *loopback) report(id plugins.ID, r *pluginpb.Report) {
	epoch := w.plugins[id].epoch
	w.later(func() { w.Plugins.Report(id, epoch, r) })
}

func (w *loopback) Command(id plugins.ID, c *pluginpb.Command) {
	switch p := w.plugins[id]; m := c.Kind.(type) {
	case *pluginpb.Command_Dial:
		if p.conns = append(p.conns, m.Dial.Conn); id > 0 || !w.ignoreDials {
			w.report(id, &pluginpb.Report{Kind: &pluginpb.Report_Dialed{Dialed: &pluginpb.Dialed{Conn: m.Dial.Conn}}})
		}
	case *pluginpb.Command_Hangup:
		p.conns = slices.DeleteFunc(p.conns, func(conn uint64) bool { return conn == m.Hangup.Conn })
	case *pluginpb.Command_Ping:
		p.pinged = m.Ping.Seq
		w.report(id, w.pong(id))
	case *pluginpb.Command_Read:
		p.reads++
		w.reads = append(w.reads, m.Read.Id)
	}
}

// pong answers a plugin's last ping.
func (w *loopback) pong(id plugins.ID) *pluginpb.Report {
	m := &pluginpb.Pong{Seq: w.plugins[id].pinged}
	if w.landed > 0 {
		m.Moved, m.Landed = w.plugins[id].conns, []*pluginpb.Landed{{Id: w.reads[len(w.reads)-1], Bytes: w.landed}}
	}
	return &pluginpb.Report{Kind: &pluginpb.Report_Pong{Pong: m}}
}

func (w *loopback) events() []core.Event {
	events, _ := w.Book.Events(core.Anyone) // Anyone always has an account
	return events
}

func (w *loopback) finish(read uint64) {
	w.report(0, &pluginpb.Report{Kind: &pluginpb.Report_Done{Done: &pluginpb.Done{Id: read}}})
	w.flush()
}

// codes takes the events, as id=code.
func (w *loopback) codes(t testing.TB) (codes []string) {
	for _, e := range slices.Clone(w.events()) {
		codes = append(codes, e.ID+"="+e.Code)
		require.NoError(t, w.Acknowledge(e.Seq))
	}
	return codes
}

func ticket(key string) []consumer.Ticket {
	return []consumer.Ticket{{Address: address, Key: key, Incarnation: "i"}}
}

func tokens(n int) layout.Span { return layout.Span{End: n} }

// start offers block 0 as "o" and pulls it into block 1 as "p", up to the read.
func (w *loopback) start(t *testing.T) {
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Pull("p", ticket("k"), []int{1}, tokens(4), time.Minute))
	w.flush()
}
