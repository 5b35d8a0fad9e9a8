package sim

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// A link is a side channel that is worse than a real one: it may also repeat messages, reorder
// them, and lose some without breaking.
type link struct {
	consumer          *host
	to                *node
	producer          *host // once connected
	id, consumerID    uint64
	broken, forgotten bool
	up, down          pipe
}

// delay is how long something sent now takes between two nodes. A partition holds it back.
func (r *run) delay(a, b *node) time.Duration {
	d := r.upTo(2 * ms)
	if r.chance(20) {
		d = r.upTo(80 * ms)
	}
	if f := r.active(partitioned, a, b); f != nil {
		d += f.until - r.now
	}
	return d
}

func (l *link) carry(p *pipe, what any, deliver func()) {
	r, from := l.consumer.run, l.consumer.node
	if l.broken || r.active(lossy, from, l.to) != nil && r.chance(3) {
		return
	}
	var arrive func()
	arrive = func() {
		switch {
		case l.broken || l.forgotten:
		case p == &l.down && l.starved():
			r.after(100*ms, arrive)
		default:
			if r.print != nil {
				r.logf("    link %s-%s: %s", from, l.to, describe(what))
			}
			deliver()
		}
	}
	p.send(r, r.delay(from, l.to), arrive)
	if r.duplicates && r.chance(10) {
		r.at(p.last+r.upTo(300*ms), arrive)
	}
	if r.reorders && l.producer != nil {
		p.last = 0 // the next message need not wait for this one
	}
}

// cut breaks the link. What was on its way is lost, and both ends find out unless it
// has been forgotten or one of them has vanished.
func (l *link) cut() {
	if l.broken {
		return
	}
	l.broken = true
	if l.forgotten || l.consumer.vanished || l.producer != nil && l.producer.vanished {
		return
	}
	r := l.consumer.run
	r.after(r.delay(l.consumer.node, l.to), func() {
		l.consumer.step(func(led *ledger.Ledger) { led.Consumer.LinkDown(l.id, core.PeerLost, "the link broke") })
	})
	if l.producer != nil {
		r.after(r.delay(l.consumer.node, l.to), func() {
			l.producer.step(func(led *ledger.Ledger) { led.Producer.Disconnected(l.consumerID) })
		})
	}
}

func (h *host) Connect(id uint64, address string) {
	to := h.nodes[slices.IndexFunc(h.nodes, func(n *node) bool { return n.address == address })]
	l := &link{consumer: h, to: to, id: id}
	h.links[id] = l
	l.up.send(h.run, h.delay(h.node, to), func() {
		if to.host.dead || l.broken {
			l.cut()
			return
		}
		l.producer, l.consumerID = to.host, uint64(len(to.host.consumers))
		l.producer.consumers = append(l.producer.consumers, l)
		l.producer.step(func(led *ledger.Ledger) { led.Producer.Connected(l.consumerID) })
		h.after(h.delay(h.node, to), func() { h.step(func(led *ledger.Ledger) { led.Consumer.LinkAlive(id) }) })
	})
}

func (h *host) Send(id uint64, m *peerpb.Request) {
	l := h.links[id]
	l.carry(&l.up, m, func() { l.producer.step(func(led *ledger.Ledger) { led.Producer.Request(l.consumerID, m) }) })
}

func (h *host) Disconnect(id uint64) {
	h.after(500*ms, h.links[id].cut)
}

func (h *host) Reply(consumerID uint64, m *peerpb.Reply) {
	l := h.consumers[consumerID]
	l.carry(&l.down, m, func() { l.consumer.step(func(led *ledger.Ledger) { led.Consumer.LinkReply(l.id, m) }) })
}

func (h *host) DisconnectConsumer(consumerID uint64) {
	l := h.consumers[consumerID]
	if h.descriptors > 0 {
		h.outcomes["link closed by a producer with few descriptors"]++
		h.faults = append(h.faults, &fault{kind: linkEvicted, a: h.node, b: l.consumer.node, effectsUntil: h.now + 200*ms})
	}
	l.cut()
}
