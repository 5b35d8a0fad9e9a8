package sim

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

// expectEnd checks promise 1: the event comes within the deadline and the time that a fence takes.
func (h *host) expectEnd(q *request, timeout time.Duration) {
	due := h.now + timeout + ledger.CancelGrace + fenceTime + ms
	q.due = due
	h.at(due, func() {
		if !q.ended && q.due == due && !h.affected(q.accepted, h.node, nil, hostFrozen) {
			h.violated("promise 1: %s has not ended", q)
		}
	})
}

// checkWrite checks promises 2 and 3 for one segment.
func (h *host) checkWrite(q *request, at, length int) {
	if q.ended && q.code != ledger.Unfenced {
		h.violated("promise 3: a plugin wrote for %s after its event", q)
	}
	for slot := at / vector; slot < (at+length)/vector; slot++ {
		if h.owners[slot] != q {
			h.violated("promise 2: a plugin wrote outside the slots of %s", q)
		}
	}
}

func (h *host) checkEvent(q *request, e ledger.Event) {
	h.outcomes[cmp.Or(e.Code, "ok")]++
	switch {
	case e.Code != "" && e.Cause == "":
		h.violated("promise 5: %s failed as %s with no cause", q, e.Code)
	case e.Code != "" && (h.faultsOver || !q.explained(e.Code)):
		h.violated("promise 4: nothing explains that %s failed as %s: %s", q, e.Code, e.Cause)
	case !q.isPull:
	case e.Code == "":
		h.checkPulled(q, e)
	case !slices.Equal(e.InvalidBlocks, slices.DeleteFunc(slices.Clone(q.blocks), func(b int) bool { return b < 0 })):
		h.violated("%s names the invalid blocks %v of %v", q, e.InvalidBlocks, q.blocks)
	}
}

// checkPulled checks promise 2 for a pull that ended ok.
func (h *host) checkPulled(q *request, e ledger.Event) {
	bytes := 0
	q.slots(func(slot int, want uint32) {
		if got := binary.LittleEndian.Uint32(h.arena[slot*vector:]); got != want {
			h.violated("promise 2: %s ended ok with %08x in place of %08x", q, got, want)
		}
		bytes += vector
	})
	if e.Bytes != bytes || q.badTickets {
		h.violated("%s ended ok with %d bytes of %d, and bad tickets: %t", q, e.Bytes, bytes, q.badTickets)
	}
	for _, other := range q.pulls {
		if other != q && other.host == h && other.ended && other.code == "" {
			h.violated("%s ended ok on a share that another request had", q)
		}
	}
	if q.reads > len(q.sources()) {
		h.outcomes["ok after a rerun"]++
	}
}

// sources returns the producer ranks that a pull reads from.
func (q *request) sources() []*node {
	g := q.host.node.cache
	return slices.DeleteFunc(slices.Clone(q.from), func(n *node) bool {
		return layout.Reads(g.KVHeads, n.cache.Rank(), g.Rank()).Count == 0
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
	cutOff := at(others, hostKilled, hostClosed, hostFrozen, partitioned, lossy)
	failed := func(o *request) bool { return o.ended && o.code != "" }

	switch code {
	case ledger.Cancelled:
		return q.cancelled
	case ledger.Shutdown:
		return h.closing
	case ledger.Corrupt:
		return slices.ContainsFunc(q.pulls, func(o *request) bool { return o.flipped })
	}
	if !q.isPull {
		switch code {
		case ledger.Abandoned:
			return slices.ContainsFunc(q.pulls, func(o *request) bool { return o.cancelled || failed(o) || o.reads > 0 && !o.ended })
		case ledger.LeaseExpired:
			return cutOff || here(hostFrozen) || at(others, linksReset) || q.unpulled || q.unoffered || q.badTickets
		}
		return false
	}

	switch code {
	case ledger.Unfenced:
		return here(unkillable)
	case ledger.Incompatible:
		return q.badTickets
	case ledger.TransportError:
		return q.readFailed
	case ledger.PluginCrashed:
		return here(crashes...)
	case ledger.PeerLost:
		return cutOff || at(others, linksReset) || at(q.sources(), crashes...)
	case ledger.Stalled:
		return cutOff || at(q.sources(), readsHang, pluginFrozen)
	case ledger.NoTransport:
		return here(cannotStart) || at(q.sources(), cannotStart, partitioned, pluginFrozen)
	case ledger.Timeout:
		return q.shortTimeout || at(others, lossy) || at(q.sources(), readsHang)
	case ledger.LeaseExpired:
		// A consumer that was frozen may repeat a confirm after the producer has forgotten the lease.
		return q.contested || q.unoffered || here(hostFrozen) || at(others, hostKilled, hostClosed, hostFrozen) || slices.ContainsFunc(q.offers, failed)
	}
	return false
}
