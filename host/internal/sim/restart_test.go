package sim

import (
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// restartEngine kills a host's engine, attached or not. Another attaches a little later, and at once
// overwrites the whole arena, so that any request that outlives the first breaks a promise.
func (h *host) restartEngine() {
	if h.vacant {
		return
	}
	h.vacant = true
	for _, q := range h.requests {
		if !q.ended {
			q.orphaned, h.orphans = true, append(h.orphans, q)
		}
	}
	h.requests = nil
	dead := h.caller
	h.mustRunAfter(h.upTo(20*ms), func() {
		h.step(func(l *ledger.Ledger) { l.Book.Detach(dead) })
		h.mustRunAfter(h.upTo(300*ms), func() { h.step(h.attach) })
	})
}

func (h *host) attach(l *ledger.Ledger) {
	var err error
	if h.caller, err = l.Book.Attach("an engine"); err == nil {
		h.awaitFence(l)
	} else if !h.closing {
		h.violated("%s let no engine attach: %v", h.node, err)
	}
}

func (h *host) awaitFence(l *ledger.Ledger) {
	switch fenced, err := l.Book.Fenced(); {
	case err != nil: // the operator restarts the host, as the error says
		if !h.affected(0, h.node, nil, unkillable) {
			h.violated("%s let no engine in: %v", h.node, err)
		}
		h.faults = append(h.faults, &fault{kind: hostKilled, a: h.node, from: h.now, until: h.now, effectsUntil: h.now + 700*ms})
		h.mustRunAfter(700*ms, func() {})
		if !h.closing {
			h.die()
			h.boot(h.node)
		}
	case !fenced:
		h.mustRunAfter(10*ms, func() { h.step(h.awaitFence) })
	default:
		h.logf("%s has a new engine", h.node)
		h.outcomes["engine restart"]++
		if len(h.orphans) > 0 {
			h.outcomes["engine restart with live requests"]++
		}
		h.forgetRequests()
		if left, _ := l.Book.Events(core.Anyone); len(left) > 0 {
			_ = l.Book.Acknowledge(core.Anyone, left[len(left)-1].Seq) // it has been issued
		}
		caller, owners := h.caller, h.owners
		h.engine = newEngine(h)
		h.caller, h.owners = caller, owners
		copy(h.arena, slices.Repeat([]byte{0xee}, len(h.arena)))
	}
}
