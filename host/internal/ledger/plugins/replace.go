package plugins

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/liveness"
)

// A plugin is replaced without a break. Its successor takes the new reads, while the old one retires: it
// finishes its own reads and serves those that our consumers have begun. If anything goes wrong with it
// meanwhile, no request fails, because every read that depended on it is run again.

// maxRetiring bounds the plugins that have been replaced and still run.
const maxRetiring = 8

// An Entry is one transport in the order of preference.
type Entry struct {
	ID   ID
	Name string
}

// A lineage is the history of all plugins that have had one name. Peers compare epochs by name, so a
// successor must go on counting where its predecessor stopped.
type lineage struct {
	lastEpoch, crashedEpoch uint64
	reputation
}

// A retirement says for how long a replaced plugin must go on serving our consumers.
type retirement struct {
	offers Offers        // those that consumers may be reading through it
	until  time.Duration // after this, it stays only for offers that a consumer reports to be reading
	latest time.Duration // if not 0, it is dismissed at this time whatever it is doing
}

// SetOrder gives the plugins in order of preference. New ones are Starting, and those that are left out retire.
func (s *Set) SetOrder(order []Entry) {
	before := s.inUse
	s.inUse = nil
	for _, e := range order {
		if s.all[e.ID] == nil {
			s.all[e.ID] = s.newPlugin(e)
		}
		s.inUse = append(s.inUse, s.all[e.ID])
	}
	s.producer.Announce()
	for _, p := range before {
		if !slices.Contains(s.inUse, p) {
			p.retire()
		}
	}
	s.consumer.PluginsChanged()

	retiring := slices.DeleteFunc(core.Sorted(s.all), func(p *Plugin) bool { return !p.Replaced() })
	for _, p := range retiring[:max(len(retiring)-maxRetiring, 0)] {
		s.Dismiss(p.ID)
	}
}

func (s *Set) newPlugin(e Entry) *Plugin {
	if s.lineages[e.Name] == nil {
		s.lineages[e.Name] = &lineage{}
	}
	p := &Plugin{ID: e.ID, Name: e.Name, set: s, lineage: s.lineages[e.Name]}
	p.pings.heartbeat.Fire, p.pings.watch = p.heartbeat, liveness.NewWatch(&p.pings.owing)
	return p
}

// Replaced reports whether the plugin has been left out of the order.
func (p *Plugin) Replaced() bool { return p.retirement != nil }

// countsAsCrash reports whether an end of this kind fails the reads that depended on the plugin.
func (p *Plugin) countsAsCrash(f Fence) bool { return !f.Deliberate && !p.Replaced() }

// Patience returns how long the plugin may be silent.
func (p *Plugin) Patience() time.Duration {
	if p.Replaced() {
		return p.set.ShortPatience()
	}
	return p.set.cfg.Stall
}

// ShortPatience returns how long to wait for a party whose reads can simply start over elsewhere.
func (s *Set) ShortPatience() time.Duration { return min(s.cfg.Stall, CancelGrace) }

func (p *Plugin) retire() {
	// Offers that are claimed later do not count: their consumers hear of the successor first.
	p.retirement = &retirement{offers: p.set.producer.ClaimedOffers(), until: p.set.clock.Now() + p.set.cfg.Pull}
	p.set.consumer.PluginReplaced(p)
	p.endHearing()
	p.wakeWaiters(p.pings.sent)
	p.dismissIfDone()
}

// dismissIfDone dismisses a replaced plugin that has ended, has nothing left to do, or has run out of
// time. Its own reads need no limit here, since their pulls have deadlines.
func (p *Plugin) dismissIfDone() (dismissed bool) {
	r, now := p.retirement, p.set.clock.Now()
	if r == nil {
		return false
	}
	serving := r.offers.AnyLive() && (now < r.until || r.offers.AnyBeingRead())
	busy := serving || p.set.consumer.Reads(p) > 0
	if dismissed = p.state != Ready || !busy || r.latest != 0 && now >= r.latest; dismissed {
		p.set.Dismiss(p.ID)
	}
	return dismissed
}

// HurryRetirements gives the plugins that are retiring at most one more stall time. It is for when their
// addresses, which hold their keys, are known to peers that are no longer trusted.
func (s *Set) HurryRetirements() {
	for _, p := range s.all {
		if r := p.retirement; r != nil && r.latest == 0 {
			r.latest = s.clock.Now() + s.cfg.Stall
		}
	}
}

// Dismiss ends a replaced plugin now. The reads that depend on it start over.
func (s *Set) Dismiss(id ID) {
	p := s.all[id]
	if p == nil {
		return
	}
	if reads := s.consumer.Reads(p); reads > 0 { // Set.Down calls Dismiss again
		p.Fence(Fence{Deliberate: true, Reason: fmt.Sprintf("it has been replaced, and its %d reads start over", reads)})
		return
	}
	s.clock.Stop(&p.pings.heartbeat)
	delete(s.all, id)
	s.consumer.PluginReleased(p)
	s.io.Release(id)
}
