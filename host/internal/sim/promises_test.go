package sim

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
)

// expectEnd checks promise 1: the event comes within the deadline and the time that a fence takes.
func (h *host) expectEnd(q *request, timeout time.Duration) {
	due := h.now + timeout + plugins.CancelGrace + fenceTime + ms
	q.due = due
	h.at(due, func() {
		if !q.ended && !q.orphaned && q.due == due && !h.affected(q.accepted, h.node, nil, hostFrozen) {
			h.violated("promise 1: %s has not ended", q)
		}
	})
}

// checkWrite checks promises 2 and 3 for one segment.
func (h *host) checkWrite(q *request, at, length int) {
	if q.ended && q.code != core.Unfenced {
		h.violated("promise 3: a plugin wrote for %s after its event", q)
	}
	for index := at / vector; index < (at+length)/vector; index++ {
		if h.owners[index] != q {
			h.violated("promise 2: a plugin wrote outside the vectors of %s", q)
		}
	}
}

func (h *host) checkEvent(q *request, e core.Event) {
	h.outcomes[cmp.Or(e.Code, "ok")]++
	switch {
	case e.Code != "" && e.Cause == "":
		h.violated("promise 5: %s failed as %s with no cause", q, e.Code)
	case q.isPull && strings.Contains(e.Cause, "gave way"):
		h.checkGaveWay(q, e)
		h.checkInvalid(q, e)
	case e.Code != "" && (h.faultsOver || !q.explained(e.Code)):
		h.violated("promise 4: nothing explains that %s failed as %s: %s", q, e.Code, e.Cause)
	case !q.isPull:
	case e.Code == "":
		h.checkPulled(q, e)
	default:
		h.checkInvalid(q, e)
	}
}

// checkGaveWay checks promise 4 for a pull that was failed ahead of its deadline: its bytes were slow
// to come, and another pull was under way with which it could have shared a link.
func (h *host) checkGaveWay(q *request, e core.Event) {
	h.outcomes["gave way"]++
	slow := slices.ContainsFunc(append(q.sources(), h.node), func(n *node) bool {
		return h.affected(q.began, n, nil, slowLink) || h.affected(q.began, n, h.node, readsHang, blackhole)
	})
	rival := slices.ContainsFunc(h.pulled, func(o *request) bool {
		// A read that does not stop delays the event.
		return o != q && (o.host == h || o.from[0] == q.from[0]) && (!o.ended || o.endedAt >= max(q.accepted, h.now-plugins.CancelGrace-fenceTime))
	})
	if e.Code != core.Timeout || !slow && !q.shortTimeout || !rival {
		h.violated("promise 4: %s failed needlessly, with a slow link: %t and a rival: %t: %s", q, slow, rival, e.Cause)
	}
}

// checkUnwell checks promise 4 for a plugin that is restarted on complaints. No fault here makes a plugin
// unwell, so one that can be probed is convicted only if its own host cannot reach it.
func (h *host) checkUnwell(p *plugin) {
	h.outcomes["restart on complaints"]++
	own := slices.ContainsFunc(h.faults, func(f *fault) bool {
		return f.a == h.node && (f.b == nil || f.b == h.node) && f.effectsUntil >= h.now-h.ledger.Config.ProbeTimeout(1)
	})
	if h.backends[p.transport].probes && !own {
		h.violated("promise 4: %s serves, and is restarted on complaints", p)
	}
}

func (h *host) checkInvalid(q *request, e core.Event) {
	var want, got []string
	for i, asked := range q.asked(false) {
		if q.allocated {
			want = append(want, fmt.Sprint(asked.Group, q.extents[i].used()))
		}
	}
	for _, invalid := range e.Invalid {
		got = append(got, fmt.Sprint(invalid.Group, invalid.Blocks))
	}
	if !slices.Equal(got, want) {
		h.violated("%s names the invalid blocks %v, and not %v", q, got, want)
	}
}

// checkPulled checks promise 2 for a pull that ended ok.
func (h *host) checkPulled(q *request, e core.Event) {
	bytes := 0
	q.vectors(func(index int, want uint32) {
		if got := binary.LittleEndian.Uint32(h.arena[index*vector:]); got != want {
			h.violated("promise 2: %s ended ok with %08x in place of %08x", q, got, want)
		}
		bytes += vector
	})
	if e.Bytes != bytes || q.badTickets {
		h.violated("%s ended ok with %d bytes of %d, and bad tickets: %t", q, e.Bytes, bytes, q.badTickets)
	}
	for _, other := range q.pulls {
		if other != q && other.host == h && other.ended && other.code == "" && len(q.sources()) > 0 {
			h.violated("%s ended ok on a share that another request had", q)
		}
	}
	for _, o := range q.offers {
		if o.open && slices.Contains(q.sources(), o.host.node) {
			h.violated("%s ended ok while %s was open", q, o)
		}
	}
	if q.reads > len(q.sources()) && q.steps > 0 {
		h.outcomes["ok in rounds"]++
	} else if q.reads > len(q.sources()) {
		h.outcomes["ok after a rerun"]++
	}
}

// sources returns the producer ranks that a pull reads from.
func (q *request) sources() []*node {
	return slices.DeleteFunc(slices.Clone(q.from), func(n *node) bool {
		return len(layout.Overlaps(n.cache, q.host.node.cache)) == 0
	})
}

// explained checks promise 4: it reports whether something that q depended on went wrong in a
// way that fits the code. A deliberate fence is never an explanation.
func (q *request) explained(code string) bool {
	h := q.host
	others := q.from // a pull needs every rank's answer, but only some ranks' plugins
	if !q.isPull {
		others = q.to
	}
	here := func(kinds ...faultKind) bool { return h.affected(q.began, h.node, nil, kinds...) }
	at := func(nodes []*node, kinds ...faultKind) bool {
		return slices.ContainsFunc(nodes, func(n *node) bool {
			return h.affected(q.began, n, nil, kinds...) || h.affected(q.began, n, h.node, kinds...)
		})
	}
	crashes := []faultKind{pluginKilled, pluginFrozen, unkillable, cannotStart}
	cutOff := at(others, hostKilled, hostClosed, hostFrozen, nameMoved, partitioned, lossy)
	slow := here(slowLink) || at(others, slowLink)
	starved := slices.ContainsFunc(h.faults, func(f *fault) bool {
		return f.starves && f.effectsUntil >= q.began && (f.a == h.node || slices.Contains(others, f.a))
	})
	// A plugin that survives its kill is no longer heard, and its payload may still starve the side channel.
	unheard := starved && here(unkillable)
	failed := func(o *request) bool { return o.ended && o.code != "" || o.orphaned }

	switch code {
	case core.Cancelled:
		return q.cancelled
	case core.Shutdown:
		return h.closing
	case core.Corrupt:
		return slices.ContainsFunc(q.pulls, func(o *request) bool { return o.flipped })
	}
	if !q.isPull {
		switch code {
		case core.Abandoned:
			return slices.ContainsFunc(q.pulls, func(o *request) bool { return o.cancelled || failed(o) || o.reads > 0 && !o.ended })
		case core.LeaseExpired:
			return cutOff || here(hostFrozen, relinked) || at(others, linksReset, linksForgotten, linkEvicted, relinked) || slow ||
				h.affected(q.began-stall, h.node, nil, nameMoved) || // an abandon went to the old host
				q.unpulled || q.unoffered || q.badTickets
		}
		return false
	}

	switch code {
	case core.Unfenced:
		return here(unkillable)
	case core.Incompatible:
		return q.badTickets
	case core.TransportError:
		return q.readFailed
	case core.PluginCrashed:
		return here(crashes...)
	case core.PeerLost:
		return cutOff || unheard || at(others, linksReset) || at(q.sources(), append(crashes, firewalled)...)
	case core.Stalled:
		return cutOff || unheard || at(q.sources(), readsHang, blackhole, pluginFrozen) ||
			slow && slices.ContainsFunc(h.backends, func(b backend) bool { return !b.counts })
	case core.NoTransport:
		return here(cannotStart) || at(q.sources(), cannotStart, partitioned, pluginFrozen, firewalled, blackhole)
	case core.Timeout:
		return q.shortTimeout || at(others, lossy) || at(q.sources(), readsHang, blackhole)
	case core.LeaseExpired:
		// A consumer that was frozen, or that got no reply for a lease time, may repeat a confirm after
		// the producer has forgotten the lease.
		return starved || at(others, lossy) || q.contested || q.unoffered || here(hostFrozen) || at(others, hostKilled, hostClosed, hostFrozen) || slices.ContainsFunc(q.offers, failed)
	}
	return false
}
