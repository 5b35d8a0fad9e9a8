package producer

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/liveness"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// descriptorsPerConsumer is about what one consumer costs the host, or one of its plugins.
const descriptorsPerConsumer = 4

// A consumer is our state for one inbound link. Its shares of leases outlive the link.
type consumer struct {
	side *Side
	id   uint64

	watch    liveness.Watch
	check    core.Timer    // looks at the watch
	lastUsed time.Duration // when it last sent anything but a heartbeat
	welcomed bool          // it has sent a message that shows that our welcome arrived
	outdated bool          // our terms have changed since that welcome

	reports   reports
	questions map[uint64]*question

	// From its hello.
	name, incarnation string
	rank, stage       layout.Rank
	compatible        bool
	overlaps          []layout.Overlap // what it reads from us
	settlers          []int            // the ranks that have shares in our leases, in each of its engine's stages
	settles           bool             // its own rank is among the settlers
}

func (c *consumer) saidHello() bool { return c.incarnation != "" }

func (c *consumer) reply(m *peerpb.Reply) { c.side.io.Reply(c.id, m) }

// Connected handles a new inbound link, whose id the caller chooses.
func (s *Side) Connected(id uint64) {
	s.makeRoomForConsumer()
	c := &consumer{side: s, id: id, watch: liveness.NewWatch(s.clock), lastUsed: s.clock.Now(), questions: map[uint64]*question{}}
	c.check.Fire = c.disconnectIfOverdue
	s.consumers[id] = c
	s.clock.Set(&c.check, s.cfg.Stall)
}

// Disconnected handles the end of an inbound link.
func (s *Side) Disconnected(id uint64) {
	if c := s.consumers[id]; c != nil {
		s.clock.Stop(&c.check)
		delete(s.consumers, id)
		for _, id := range slices.Sorted(maps.Keys(c.questions)) {
			c.answer(id, nil)
		}
	}
}

func (c *consumer) disconnect() {
	c.side.Disconnected(c.id)
	c.side.io.DisconnectConsumer(c.id)
}

func (c *consumer) disconnectIfOverdue() {
	if patience := c.side.cfg.Stall; c.watch.Overdue(patience) {
		c.disconnect()
	} else {
		c.side.clock.Set(&c.check, patience-c.watch.Silence())
	}
}

// makeRoomForConsumer closes the least recently used links until there is room for one more. Their
// consumers connect again when they need to. One that has not been welcomed yet would take the link's end
// for a refusal, so it is closed only if MaxPeers is reached.
func (s *Side) makeRoomForConsumer() {
	limit := s.cfg.LinkLimit(descriptorsPerConsumer)
	if len(s.consumers) < limit {
		return
	}
	consumers := core.Sorted(s.consumers)
	slices.SortStableFunc(consumers, func(a, b *consumer) int { return cmp.Compare(a.lastUsed, b.lastUsed) })
	for _, c := range consumers {
		if n := len(s.consumers); n >= core.MaxPeers || n >= limit && c.welcomed {
			c.disconnect()
		}
	}
}

// Relink closes every consumer's link, so that it connects again and learns our present terms. If our
// welcome may not have reached it yet, the link is closed only once it has.
func (s *Side) Relink() {
	for _, c := range core.Sorted(s.consumers) {
		if c.outdated = c.saidHello(); c.welcomed {
			c.disconnect()
		}
	}
}

// Request handles a consumer's message.
func (s *Side) Request(id uint64, request *peerpb.Request) {
	c := s.consumers[id]
	if c == nil || !c.saidHello() && request.GetHello() == nil {
		return
	}
	c.watch.Reset()
	c.welcomed = c.welcomed || request.GetHello() == nil
	if renew := request.GetRenew(); renew == nil || len(renew.Refs) > 0 {
		c.lastUsed = s.clock.Now()
	}
	switch m := request.Kind.(type) {
	case *peerpb.Request_Hello:
		c.onHello(m.Hello)
	case *peerpb.Request_Claim:
		c.claimWhenOffered(m.Claim)
	case *peerpb.Request_Abandon:
		c.abandonWhenOffered(m.Abandon)
	case *peerpb.Request_Renew:
		c.onRenew(m.Renew)
		c.onReadings(m.Renew.GetReadings())
	case *peerpb.Request_Confirm:
		c.onConfirm(m.Confirm)
	case *peerpb.Request_Check:
		c.onCheck(m.Check)
	case *peerpb.Request_Probed:
		c.answer(m.Probed.GetId(), m.Probed)
	}
	if c.outdated && c.welcomed {
		c.disconnect()
	}
}

// onHello welcomes a consumer even if it is incompatible. The consumer comes to the same conclusion from
// our welcome, and then still needs the link to abandon its shares.
func (c *consumer) onHello(m *peerpb.Hello) {
	var ok bool
	if c.rank, c.stage, ok = core.RanksOf(m.GetCache()); !ok || m.GetIncarnation() == "" {
		c.disconnect()
		return
	}
	cfg := c.side.cfg
	theirs, err := cfg.Negotiate(m)
	if c.compatible, c.overlaps = err == nil, nil; c.compatible {
		c.overlaps = layout.Overlaps(cfg.Cache, theirs)
	} else if !layout.Shardable(cfg.Cache.Groups[0].KVHeads, c.rank.Size) {
		// It has another model, so let any one of its ranks abandon the whole lease.
		c.rank, c.stage = layout.Rank{Size: 1}, layout.Rank{Size: 1}
	}
	c.name, c.incarnation = cmp.Or(safelog.Text(m.Name), "a consumer"), m.Incarnation
	c.settlers = layout.Settlers(cfg.Cache, c.rank.Size)
	c.settles = slices.Contains(c.settlers, c.rank.Index)
	c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Welcome{Welcome: &peerpb.Welcome{
		Hello: cfg.Hello(), Transports: c.side.announced,
		LeaseNs: int64(cfg.Lease), StallNs: int64(cfg.Stall), Checksum: cfg.Checksum,
	}}})
}

// onCheck tells a consumer whether one of our plugins is alive. It pings the plugin first: the consumer's
// plugin often notices a death before we do, so our present state may be out of date.
func (c *consumer) onCheck(m *peerpb.Check) {
	answer := func() {
		c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Checked{Checked: &peerpb.Checked{Id: m.Id, Transports: c.side.announced}}})
	}
	for _, p := range c.side.plugins.InUse() {
		if p.Name == m.Transport && p.Epoch() == m.Epoch && p.State() == plugins.Ready {
			if p.AfterPing(func() { p.AfterHearing(c.incarnation, answer) }); m.Complaint {
				p.Complain(plugins.Complaint{Incarnation: c.incarnation, Check: m.Id})
			}
			return
		}
	}
	answer()
}
