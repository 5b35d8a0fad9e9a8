package ledger

import (
	"fmt"
	"slices"
	"time"
)

// A plugin is replaced without a break: its successor takes the new reads, while it finishes its own
// and serves those of our consumers. Whatever then goes wrong with it costs no request, since every
// read that depended on it is run again.

// maxRetiring bounds the plugins that have been replaced and still run.
const maxRetiring = 8

// A Slot is one supervisor's plugin, over its restarts. The caller picks the ID, and never reuses it.
type Slot struct {
	ID   int
	Name string
}

// A lineage is all the plugins that have had one name. It outlasts them, because peers compare epochs.
type lineage struct {
	lastEpoch, crashedEpoch uint64
	reputation
}

// A retirement is what a replaced plugin still has to do, besides its own reads.
type retirement struct {
	offers []*offer      // that consumers may be reading through it
	until  time.Duration // from then on, only those count that are reported as being read
	latest time.Duration // if not 0, when it ends in any case
}

// SetTransports gives the plugins in order of preference. New ones are starting, and those that are
// left out retire.
func (l *Ledger) SetTransports(order []Slot) {
	before := l.plugins
	l.plugins = nil
	for _, s := range order {
		if l.slots[s.ID] == nil {
			l.slots[s.ID] = l.newPlugin(s)
		}
		l.plugins = append(l.plugins, l.slots[s.ID])
	}
	l.announceTransports()
	for _, p := range before {
		if !slices.Contains(l.plugins, p) {
			l.beginRetirement(p)
		}
	}
	l.rerouteAll()

	retiring := slices.DeleteFunc(sortedByKey(l.slots), func(p *plugin) bool { return p.retiring == nil })
	for _, p := range retiring[:max(len(retiring)-maxRetiring, 0)] {
		l.Dismiss(p.slot)
	}
}

func (l *Ledger) newPlugin(s Slot) *plugin {
	if l.lineages[s.Name] == nil {
		l.lineages[s.Name] = &lineage{}
	}
	p := &plugin{slot: s.ID, name: s.Name, lineage: l.lineages[s.Name], conns: map[uint64]*conn{}, reads: map[uint64]*read{}}
	p.heartbeat.fire = func() { l.pluginHeartbeat(p) }
	return p
}

func (l *Ledger) beginRetirement(p *plugin) {
	p.retiring = &retirement{until: l.now + l.cfg.Pull}
	// A claim that is granted from now on reaches its consumer after the news of the successor.
	for _, o := range l.leases.byKey {
		if o.request != nil && o.shares != nil {
			p.retiring.offers = append(p.retiring.offers, o)
		}
	}
	for _, c := range sortedByKey(p.conns) {
		l.retire(c)
		l.dequeue(c)
	}
	for _, peer := range l.peers {
		delete(peer.routes, p.slot)
	}
	l.answerChecks(p, p.pinged)
	l.checkRetirement(p)
}

// checkRetirement dismisses a retiring plugin that has nothing left to do, or no time left. Its own
// reads have their deadlines.
func (l *Ledger) checkRetirement(p *plugin) {
	r := p.retiring
	r.offers = slices.DeleteFunc(r.offers, func(o *offer) bool { return o.request == nil })
	serving := len(r.offers) > 0 && (l.now < r.until || l.beingRead(r.offers))
	if p.state != ready || len(p.reads) == 0 && !serving || r.latest != 0 && l.now >= r.latest {
		l.Dismiss(p.slot)
	}
}

// beingRead reports whether a consumer has lately told of reading one of the offers.
func (l *Ledger) beingRead(offers []*offer) bool {
	for _, c := range l.consumers {
		for _, m := range c.readings {
			if slices.ContainsFunc(offers, func(o *offer) bool { return o.lease == m.GetLease() }) {
				return true
			}
		}
	}
	return false
}

// HurryRetirements gives the plugins that are retiring one stall time more at most, since their
// addresses are known to peers that are no longer trusted.
func (l *Ledger) HurryRetirements() {
	for _, p := range l.slots {
		if r := p.retiring; r != nil && r.latest == 0 {
			r.latest = l.now + l.cfg.Stall
		}
	}
}

// Dismiss ends a retiring plugin now. The reads that depend on it start over.
func (l *Ledger) Dismiss(slot int) {
	switch p := l.slots[slot]; {
	case p == nil:
	case len(p.reads) > 0: // PluginDown comes back here
		l.fence(p, Fence{Deliberate: true, Reason: fmt.Sprintf("it has been replaced, and its %d reads start over", len(p.reads))})
	default:
		l.stopTimer(&p.heartbeat)
		delete(l.slots, slot)
		l.io.Release(slot)
	}
}

// patience is how long a plugin, or a connection of it, may be silent. It is short if the reads can
// simply start over elsewhere.
func (l *Ledger) patience(replaced bool) time.Duration {
	if replaced {
		return min(l.cfg.Stall, CancelGrace)
	}
	return l.cfg.Stall
}
