package sim

import (
	"maps"
	"slices"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// slowBetween returns the slow link that lies between two nodes now, if there is one.
func (r *run) slowBetween(a, b *node) *fault {
	if f := r.active(slowLink, a, nil); f != nil {
		return f
	}
	return r.active(slowLink, b, nil)
}

func (r *run) slowDown(f *fault) {
	f.rate, f.starves = float64(10+r.IntN(100)), r.chance(3)
	r.share(f)
}

// served returns the reads that a plugin is serving on one connection, which is all of them for
// a backend that does not count bytes.
func (p *plugin) served(conn uint64) (reads []*read) {
	for _, id := range slices.Sorted(maps.Keys(p.reads)) {
		r := p.reads[id]
		if r.conn == conn && (reads == nil || !p.host.backends[p.transport].counts || plan.Passes(r.size, reads[len(reads)-1].size)) {
			reads = append(reads, r)
		}
	}
	return reads
}

// share gives each connection that crosses a slow link its part of what that carries in one tick.
func (r *run) share(f *fault) {
	const tick = 25 * ms
	if r.now >= f.until {
		return
	}
	r.after(tick, func() { r.share(f) })
	type flow struct {
		plugin *plugin
		reads  []*read
		weight float64
	}
	var flows []flow
	var weights float64
	for _, n := range r.nodes {
		for _, s := range n.host.supervisors {
			p := s.plugin
			for _, conn := range slices.Sorted(maps.Keys(p.conns)) {
				from := p.conns[conn]
				if reads := p.served(conn); reads != nil && !p.dead && !p.frozen && !from.dead && !from.frozen && !r.blocks(blackhole, p, from) && r.slowBetween(n, from.host.node) == f {
					weight := (1 + float64(conn%4)/4) * (0.5 + r.Float64()) // no network is fair
					flows, weights = append(flows, flow{p, reads, weight}), weights+weight
				}
			}
		}
	}
	for _, flow := range flows {
		p := flow.plugin
		for _, read := range flow.reads {
			read.arrived += f.rate * tick.Seconds() * flow.weight / weights / float64(len(flow.reads))
			if r.backends[p.transport].counts {
				p.noteMoved(read)
			}
			if read.hasSlice() {
				p.advance(read, func() {})
			}
		}
	}
}

// hasSlice reports whether a slow link has carried all of the read's next slice.
func (r *read) hasSlice() bool { return int(r.arrived) >= min(r.slice, r.rest.Bytes) }

// landed counts the bytes that have been copied, and those of the next slice that have arrived.
func (r *read) landed() int { return min(r.size-r.rest.Bytes+int(r.arrived), r.size) }

// starved reports whether payload leaves no room for a link's replies.
func (l *link) starved() bool {
	h := l.consumer
	f := h.slowBetween(h.node, l.to)
	at, ok := h.payloadAt[l.producer]
	return f != nil && f.starves && ok && h.now-at < 200*ms
}
