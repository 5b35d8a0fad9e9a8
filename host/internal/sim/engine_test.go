package sim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

const vector = 4 // bytes

// A transfer is one request on its way from all ranks of one engine to all ranks of another.
type transfer struct {
	number   int
	from, to []*node
	began    time.Duration
	offered  layout.Span
	tickets  []ledger.Ticket
	offers   []*request
	pulls    []*request

	// What the engines did wrong on purpose, or failed to do.
	badTickets, contested, unoffered, unpulled bool
}

// A request is an offer or a pull that a host has accepted.
type request struct {
	*transfer
	host   *host
	id     string
	isPull bool
	blocks []int
	span   layout.Span

	accepted, due time.Duration
	reads         int
	ended         bool
	code          string

	cancelled, shortTimeout, readFailed, flipped bool
}

func (q *request) String() string {
	return fmt.Sprintf("%s's %s %q of transfer %d", q.host.node, map[bool]string{false: "offer", true: "pull"}[q.isPull], q.id, q.number)
}

// An engine is the model of a host's caller. It reuses ids and blocks as soon as it may.
type engine struct {
	requests    []*request // until acknowledged
	free        []int
	owners      []*request // by vector: the last pull that was to write it
	seen        uint64
	quarantined int
	strides     map[string]int
}

func newEngine(h *host) engine {
	g := h.node.cache
	b := engine{free: h.Perm(g.Blocks), owners: make([]*request, g.Bytes()/vector), strides: map[string]int{}}
	sizes := map[string]int{"layer": g.Layers, "kv": 2, "block": g.Blocks, "token": g.BlockSize, "head": max(g.KVHeads/g.TPSize, 1)}
	if g.MLA {
		sizes["kv"] = 1
	}
	stride := 1
	for _, axis := range slices.Backward(g.Order) {
		b.strides[axis] = stride
		stride *= sizes[axis]
	}
	return b
}

// slots calls visit with the place and the right value of each of a request's vectors.
func (q *request) slots(visit func(slot int, value uint32)) {
	g, s := q.host.node.cache, q.host.strides
	layers, kvs, blocks, tokens, heads := s["layer"], s["kv"], s["block"], s["token"], s["head"]
	kv := 2
	if g.MLA {
		kv = 1
	}
	for layer := range g.Layers {
		for k := range kv {
			for token := q.span.Skip; token < q.span.End; token++ {
				for head := range max(g.KVHeads/g.TPSize, 1) {
					slot := layer*layers + k*kvs + q.blocks[token/g.BlockSize]*blocks + token%g.BlockSize*tokens + head*heads
					visit(slot, uint32(q.number<<20|layer<<18|k<<16|token<<8|(g.TPRank*g.KVHeads/g.TPSize+head)))
				}
			}
		}
	}
}

func (h *host) put(slot int, value uint32) {
	binary.LittleEndian.PutUint32(h.arena[slot*vector:], value)
}

// allocate gives q a block table for its span, unless too few blocks are free.
func (h *host) allocate(q *request) bool {
	first, end := h.node.cache.Entries(q.span)
	if end-first > len(h.free) {
		return false
	}
	rest := len(h.free) - (end - first)
	q.blocks = append(slices.Repeat([]int{-1}, first), h.free[rest:]...)
	h.free = h.free[:rest]
	return true
}

func (h *host) release(q *request) {
	for _, b := range q.blocks {
		if b >= 0 {
			h.free = append(h.free, b)
		}
	}
}

func (h *host) newRequest(t *transfer, isPull bool, span layout.Span) *request {
	q := &request{transfer: t, host: h, isPull: isPull, span: span}
	for n := 0; q.id == "" || slices.ContainsFunc(h.requests, func(o *request) bool { return o.id == q.id }); n++ {
		q.id = fmt.Sprint("r", n)
	}
	return q
}

// accept records the answer to a call, and reports whether the request is now live.
func (h *host) accept(q *request, err error, timeout time.Duration) bool {
	if errors.Is(err, ledger.ErrShutdown) && h.closing {
		return false
	} else if err != nil {
		h.violated("%s was refused: %v", q, err)
	}
	if !slices.Contains(h.requests, q) {
		h.logf("%s begins: tokens %v", q, q.span)
		q.accepted = h.now
		h.requests = append(h.requests, q)
		h.unfinished++
		if !h.faultsOver && h.chance(8) {
			h.after(h.upTo(pick(h.run, []time.Duration{5 * ms, 400 * ms})), func() { h.cancel(q) })
		}
	}
	h.expectEnd(q, timeout)
	return true
}

func (h *host) cancel(q *request) {
	h.step(func(l *ledger.Ledger) {
		if slices.Contains(h.requests, q) { // or else the id may be another request's by now
			h.logf("%s is cancelled", q)
			q.cancelled = true
			l.Cancel(q.id)
		}
	})
}

func (r *run) transfer(from, to []*node) {
	if from[0] == to[0] && len(r.engines) > 1 && (r.faultsOver || !r.chance(5)) {
		if r.faultsOver {
			return
		}
		to = r.engines[(slices.IndexFunc(r.engines, func(e []*node) bool { return e[0] == from[0] })+1)%len(r.engines)]
	}
	r.transfers++
	t := &transfer{number: r.transfers, from: from, to: to, began: r.now}
	t.offered.End = 1 + r.IntN(7)
	if r.chance(4) {
		t.offered.Skip = r.IntN(t.offered.End)
	}
	early := r.chance(4) // the tickets are written ahead of the offers
	for _, n := range from {
		h, ticket := n.host, ledger.Ticket{Address: n.address, Key: fmt.Sprint("k", t.number)}
		if early {
			r.mustRunAfter(r.upTo(200*ms), func() { h.offer(t, ticket.Key) })
		} else {
			ticket.Incarnation = h.incarnation
			h.offer(t, ticket.Key)
			t.unoffered = t.unoffered || h.frozen
		}
		t.tickets = append(t.tickets, ticket)
	}
	r.Shuffle(len(t.tickets), func(i, j int) { t.tickets[i], t.tickets[j] = t.tickets[j], t.tickets[i] })

	span := layout.Span{Skip: t.offered.Skip, End: t.offered.End}
	if r.chance(3) {
		span.Skip += r.IntN(span.End - span.Skip + 1)
	}
	rounds := 1
	if !r.faultsOver {
		switch r.IntN(30) {
		case 0:
			t.badTickets, t.tickets = true, append(t.tickets, t.tickets[0])
		case 1:
			if t.badTickets = len(t.tickets) > 1; t.badTickets {
				t.tickets = t.tickets[1:]
			}
		case 2:
			t.contested, rounds = true, 2
		case 3:
			t.unpulled, rounds = true, 0
		}
	}
	for range rounds {
		for _, n := range to {
			h := n.host
			r.mustRunAfter(r.upTo(50*ms), func() { h.consume(t, span) })
		}
	}
}

func (h *host) offer(t *transfer, key string) {
	t.unoffered = t.unoffered || h.dead
	h.step(func(l *ledger.Ledger) {
		q := h.newRequest(t, false, t.offered)
		if !h.allocate(q) {
			t.unoffered = true
			return
		}
		q.slots(h.put)
		// The lease lasts as long as a hold and then a pull renew it.
		if !h.accept(q, l.Offer(q.id, key, q.blocks, q.span), 2*longTimeout+2*lease) {
			t.unoffered = true
			return
		}
		t.offers = append(t.offers, q)
	})
}

// consume pulls a transfer, perhaps after holding it for longer than the lease.
func (h *host) consume(t *transfer, span layout.Span) {
	t.unpulled = t.unpulled || h.dead || h.closing
	h.step(func(l *ledger.Ledger) {
		q := h.newRequest(t, true, span)
		t.pulls = append(t.pulls, q)
		if h.faultsOver || !h.chance(4) {
			h.pull(q)
		} else if h.accept(q, l.Hold(q.id, t.tickets, longTimeout), longTimeout) {
			wait := h.upTo(pick(h.run, []time.Duration{10 * ms, 500 * ms, 500 * ms, lease * 3 / 2}))
			h.after(wait, func() { h.step(func(*ledger.Ledger) { h.pull(q) }) })
		}
	})
}

func (h *host) pull(q *request) {
	if q.ended {
		return
	}
	if !h.allocate(q) {
		q.unpulled, q.cancelled = true, true
		if slices.Contains(h.requests, q) {
			h.ledger.Cancel(q.id)
		}
		return
	}
	q.slots(func(slot int, _ uint32) { h.owners[slot] = q })
	asked, timeout := q.span, longTimeout
	if h.chance(2) {
		asked.End = 0
	}
	if q.shortTimeout = !h.faultsOver && h.chance(12); q.shortTimeout {
		timeout = 1 + h.upTo(300*ms)
	}
	h.accept(q, h.ledger.Pull(q.id, q.tickets, q.blocks, asked, timeout), timeout)
}

// takeEvents acts on new events at once, and acknowledges them a little later.
func (h *host) takeEvents() {
	for _, e := range h.ledger.Events(ledger.MaxLive) {
		if e.Seq <= h.seen {
			continue
		}
		h.seen++
		i := slices.IndexFunc(h.requests, func(q *request) bool { return q.id == e.ID })
		if e.Seq != h.seen || i < 0 || h.requests[i].ended {
			h.violated("%s got an event that no request was waiting for: %+v", h.node, e)
		}
		q := h.requests[i]
		h.logf("%s ends: %s %s", q, e.Code, e.Cause)
		q.ended, q.code = true, e.Code
		h.unfinished--
		h.checkEvent(q, e)

		if e.Code == ledger.Unfenced {
			h.quarantined += len(e.InvalidBlocks)
		} else if q.blocks != nil {
			q.slots(func(slot int, _ uint32) { h.put(slot, 0xdeadbeef) })
			h.release(q)
		}
		h.mustRunAfter(h.upTo(10*ms), func() { h.step(func(l *ledger.Ledger) { h.acknowledge(e.Seq, q) }) })
	}
}

func (h *host) acknowledge(seq uint64, q *request) {
	if err := h.ledger.Acknowledge(seq); err != nil {
		h.violated("%s: %v", h.node, err)
	}
	h.requests = slices.DeleteFunc(h.requests, func(o *request) bool { return o == q })
}

// forgetRequests gives up the requests of a host that has died.
func (h *host) forgetRequests() {
	for _, q := range h.requests {
		if !q.ended {
			q.ended, q.code = true, "died"
			h.unfinished--
		}
	}
}
