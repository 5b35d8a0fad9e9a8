package sim

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
)

// A supervisor starts one plugin again whenever it ends.
type supervisor struct {
	id        plugins.ID
	transport int
	plugin    *plugin // the newest
	released  bool
}

func (h *host) newSupervisor(transport int) *supervisor {
	s := &supervisor{id: plugins.ID(len(h.supervisors)), transport: transport}
	s.plugin = &plugin{process: process{dead: true}, host: h, supervisor: s, ending: true}
	h.supervisors = append(h.supervisors, s)
	return s
}

func (h *host) applyOrder(l *ledger.Ledger) {
	var order []plugins.Entry
	for _, s := range h.order {
		order = append(order, plugins.Entry{ID: s.id, Name: h.backends[s.transport].name})
	}
	l.Plugins.SetOrder(order)
}

// Release lets the plugin live for a while yet, so that a read which it still had would write late.
func (h *host) Release(id plugins.ID) {
	s := h.supervisors[id]
	h.logf("%s is released", s.plugin)
	s.released = true
	h.after(h.upTo(200*ms), func() { s.plugin.dead = !s.plugin.survivesKill || s.plugin.dead })
}

// operate does what a reload or a restart may. That is no fault, so it explains no failure.
func (r *run) operate() {
	h := pick(r, r.nodes).host
	h.step(func(l *ledger.Ledger) {
		if h.closing {
			return
		}
		switch r.IntN(6) {
		case 0:
			r.logf("RELOAD of %s: another order", h.node)
			shuffle(r, h.order)
			h.applyOrder(l)
		case 1:
			r.logf("RELOAD of %s: other terms", h.node)
			h.settings.Name += "'"
			h.settings.Lease = pick(r, []time.Duration{lease, lease * 9 / 10})
			l.Configure(h.settings)
			h.noteRelink()
		case 2:
			r.logf("RELOAD of %s: another secret", h.node)
			l.Consumer.Relink()
			h.noteRelink()
		case 3:
			h.checkRemaining(l)
		default:
			h.replacePlugin(l)
		}
	})
}

// checkRemaining asks whether the last backend alone would do. It reaches every machine, so only a fault can
// make the answer no.
func (h *host) checkRemaining(l *ledger.Ledger) {
	h.logf("RELOAD of %s: would one transport do?", h.node)
	h.outcomes["check before a removal"]++
	answers := 0
	l.CheckRemaining([]string{h.backends[len(h.backends)-1].name}, func(cutOff []string) {
		injected := slices.ContainsFunc(h.faults, func(f *fault) bool { return f.kind != relinked && f.kind != linkEvicted })
		if answers++; answers > 1 || cutOff != nil && !injected {
			h.violated("answer %d to %s's check before a removal is %q", answers, h.node, cutOff)
		}
	})
	var await func(until time.Duration)
	await = func(until time.Duration) {
		switch {
		case answers > 0 || h.dead:
		case h.now > until && !h.frozen:
			h.violated("%s's check before a removal has no answer", h.node)
		default:
			h.mustRunAfter(100*ms, func() { await(until) })
		}
	}
	await(h.now + l.Config.ProbeTimeout(1) + stall + 100*ms)
}

// noteRelink explains only an offer that lasts until its lease ends: an abandon may go down with a link.
func (h *host) noteRelink() {
	h.outcomes["relink"]++
	h.faults = append(h.faults, &fault{kind: relinked, a: h.node, effectsUntil: h.now + 700*ms})
}

func (h *host) replacePlugin(l *ledger.Ledger) {
	i := h.IntN(len(h.order))
	old, successor := h.order[i], h.newSupervisor(h.order[i].transport)
	h.logf("RESTART of %s", old.plugin)
	if len(old.plugin.reads) > 0 && !old.plugin.dead {
		h.outcomes["restart in mid-read"]++
	}
	h.order[i] = successor
	h.applyOrder(l)
	if h.chance(3) { // it has a fixed port
		l.Plugins.Dismiss(old.id)
		h.mustRunAfter(h.upTo(300*ms), func() { h.launch(successor) })
	} else {
		h.mustRunAfter(0, func() { h.launch(successor) })
	}
}
