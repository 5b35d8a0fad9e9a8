package sim

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

type faultKind string

const (
	pluginKilled faultKind = "plugin killed"
	pluginFrozen faultKind = "plugin frozen"
	unkillable   faultKind = "plugin unkillable"
	cannotStart  faultKind = "plugin cannot start"
	hostKilled   faultKind = "host killed"
	hostClosed   faultKind = "host closed"
	hostFrozen   faultKind = "host frozen"
	engineKilled faultKind = "engine killed"
	nameMoved    faultKind = "name moved" // to a new host, while the old one goes silent
	slowLink     faultKind = "slow link"  // which all payload to and from the node shares
	relinked     faultKind = "relinked"   // not injected: a reload does it

	// These lie between two nodes.
	linksReset     faultKind = "links reset"
	linksForgotten faultKind = "links forgotten" // by a middlebox, so that they carry nothing more
	linkEvicted    faultKind = "link evicted"    // not injected: a host does it for lack of descriptors
	partitioned    faultKind = "partitioned"
	lossy          faultKind = "messages lost"
	readsHang      faultKind = "reads hang"
	readsFail      faultKind = "reads fail"
	bitsFlip       faultKind = "bits flip"

	// These lie between two nodes too, but only on the path of one transport. The side channel is sound.
	firewalled faultKind = "firewalled" // its dials and reads are rejected
	blackhole  faultKind = "blackhole"  // it connects, and carries no payload
)

var (
	nodeFaults = []faultKind{pluginKilled, pluginKilled, pluginFrozen, unkillable, cannotStart, hostKilled, hostClosed, hostFrozen, engineKilled, nameMoved, slowLink, slowLink}
	pairFaults = []faultKind{linksReset, linksForgotten, partitioned, lossy, readsHang, readsFail, bitsFlip, firewalled, blackhole}
)

// A fault is active between from and until. It can explain failures up to effectsUntil.
type fault struct {
	kind                      faultKind
	a, b                      *node
	from, until, effectsUntil time.Duration
	transport                 int // of a fault on one transport's path

	// Of a slow link.
	rate    float64 // bytes a second
	starves bool    // its payload holds back the side channel
}

func (f *fault) between(a, b *node) bool { return f.a == a && f.b == b || f.a == b && f.b == a }

// active returns the fault of that kind that acts now on a node, or between two.
func (r *run) active(kind faultKind, a, b *node) *fault {
	for _, f := range r.faults {
		if f.kind == kind && r.now < f.until && f.between(a, b) {
			return f
		}
	}
	return nil
}

// blocks reports whether a fault of that kind acts now on the path between two plugins.
func (r *run) blocks(kind faultKind, from, to *plugin) bool {
	return slices.ContainsFunc(r.faults, func(f *fault) bool {
		return f.kind == kind && r.now < f.until && f.transport == from.transport && f.between(from.host.node, to.host.node)
	})
}

// affected reports whether a fault of these kinds has had effects on a node, or between two, since
// that time.
func (r *run) affected(since time.Duration, a, b *node, kinds ...faultKind) bool {
	return slices.ContainsFunc(r.faults, func(f *fault) bool {
		return f.effectsUntil >= since && f.between(a, b) && slices.Contains(kinds, f.kind)
	})
}

func (r *run) injectFault() {
	f := &fault{kind: pick(r, nodeFaults), a: pick(r, r.nodes), from: r.now}
	if r.chance(3) {
		f.kind, f.b = pick(r, pairFaults), pick(r, r.nodes)
	}
	h := f.a.host
	p := pick(r, h.supervisors).plugin
	if h.dead || h.closing || h.frozen {
		return
	}
	lasts := r.upTo(pick(r, []time.Duration{stall / 4, 2 * stall}))
	if f.transport = p.transport; f.kind == slowLink || f.kind == firewalled || f.kind == blackhole {
		lasts = r.upTo(4 * stall)
	}
	f.until = r.now + lasts
	// A host takes up to 400 ms to hear of a death, and its peers a moment more.
	f.effectsUntil = f.until + 700*ms
	r.faults = append(r.faults, f)
	r.logf("FAULT %s: %s %v (%s) for %s", f.kind, f.a, f.b, p, lasts)
	over := func() {}

	switch f.kind {
	case pluginKilled:
		f.until, f.effectsUntil = r.now, r.now+700*ms
		p.end(true)
	case cannotStart:
		p.end(true)
	case pluginFrozen:
		p.frozen, over = true, p.thaw
	case unkillable:
		if p.ending {
			return
		}
		p.survivesKill, f.effectsUntil = true, r.now+fenceTime+700*ms
		p.end(false)
	case hostFrozen:
		h.frozen, over = true, h.thaw
	case engineKilled:
		h.restartEngine()
	case hostKilled:
		h.die()
		over = func() { r.boot(f.a) }
	case hostClosed:
		h.closing, f.effectsUntil = true, time.Hour
		h.step(func(l *ledger.Ledger) {
			l.BeginClosing()
			l.Book.AbortAll()
		})
		r.restartOnceIdle(h, f)
	case nameMoved:
		f.until, f.effectsUntil, h.vanished = r.now, r.now, true
		h.die()
		r.boot(f.a)
	case slowLink:
		r.slowDown(f)
	case firewalled, blackhole: // enough pulls to make a host complain
		for range 6 {
			r.mustRunAfter(r.upTo(lasts), func() { r.transfer(r.engineOf(f.a), r.engineOf(f.b)) })
		}
	case linksForgotten:
		f.until, f.effectsUntil = r.now, r.now+stall
		for _, l := range h.consumers {
			l.forgotten = l.forgotten || l.consumer.node == f.b
		}
	case linksReset:
		f.until, f.effectsUntil = r.now, r.now+200*ms
		for _, l := range h.consumers {
			if l.consumer.node == f.b {
				l.cut()
			}
		}
	}
	r.mustRunAfter(f.until-r.now, over)
	r.mustRunAfter(min(f.effectsUntil, f.until+fenceTime)-r.now, func() {})
}

func (r *run) restartOnceIdle(h *host, f *fault) {
	if h.ledger.Book.Live() != (core.Live{}) {
		r.mustRunAfter(50*ms, func() { r.restartOnceIdle(h, f) })
		return
	}
	h.die()
	f.effectsUntil = r.now + 700*ms
	r.mustRunAfter(r.upTo(200*ms), func() { r.boot(h.node) })
	r.mustRunAfter(700*ms, func() {})
}

func (r *run) engineOf(n *node) []*node {
	return r.engines[slices.IndexFunc(r.engines, func(ranks []*node) bool { return slices.Contains(ranks, n) })]
}
