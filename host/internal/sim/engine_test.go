package sim

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/producer"
)

// A transfer is one request on its way from all ranks of one engine to all ranks of another.
type transfer struct {
	number    int
	from, to  []*node
	began     time.Duration
	offered   map[string]layout.Span // by group
	timeout   time.Duration          // of its pulls, if not drawn
	steps     int                    // in which its offers grow, if they are open
	offerWait time.Duration
	tickets   []consumer.Ticket
	offers    []*request
	pulls     []*request

	// What the engines did wrong on purpose, or failed to do.
	badTickets, contested, unoffered, unpulled bool
}

// A request is an offer or a pull that a host has accepted.
type request struct {
	*transfer
	host   *host
	id     string
	isPull bool

	extents   []extent
	allocated bool
	open      bool // an offer that has not been completed

	accepted, due, endedAt time.Duration
	reads                  int
	ended                  bool
	code, transport        string

	orphaned bool // its engine has died

	cancelled, shortTimeout, readFailed, flipped bool
}

func (q *request) String() string {
	return fmt.Sprintf("%s's %s %q of transfer %d", q.host.node, map[bool]string{false: "offer", true: "pull"}[q.isPull], q.id, q.number)
}

// An engine is the model of a host's caller. It reuses ids and blocks as soon as it may.
type engine struct {
	caller      core.Caller
	requests    []*request // until acknowledged
	free        [][]int    // by group
	owners      []*request // by vector: the last pull that was to write it
	seen        uint64
	quarantined int

	vacant  bool       // it has died, and no other has been let in
	orphans []*request // that it left live
}

func newEngine(h *host) engine {
	e := engine{owners: make([]*request, h.node.cache.Bytes()/vector)}
	for _, g := range h.node.cache.Groups {
		e.free = append(e.free, h.Perm(g.Blocks))
	}
	return e
}

func (h *host) newRequest(t *transfer, isPull bool, spans map[string]layout.Span) *request {
	q := &request{transfer: t, host: h, isPull: isPull}
	for _, g := range h.node.cache.Groups {
		if span, ok := spans[g.Name]; ok {
			q.extents = append(q.extents, extent{group: g, span: span})
		}
	}
	for n := 0; q.id == "" || slices.ContainsFunc(h.requests, func(o *request) bool { return o.id == q.id }); n++ {
		q.id = fmt.Sprint("r", n)
	}
	return q
}

// accept records the answer to a call, and reports whether the request is now live.
func (h *host) accept(q *request, err error, timeout time.Duration) bool {
	if errors.Is(err, core.ErrShutdown) && h.closing {
		return false
	} else if err != nil {
		h.violated("%s was refused: %v", q, err)
	}
	if !slices.Contains(h.requests, q) {
		h.logf("%s begins", q)
		q.accepted = h.now
		h.requests = append(h.requests, q)
		h.unfinished++
		if !h.faultsOver && !h.orderly && h.chance(8) {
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
			l.Book.Cancel(h.caller, q.id)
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
	t := &transfer{number: r.transfers, from: from, to: to, began: r.now, offered: map[string]layout.Span{}}
	pulled := map[string]layout.Span{}
	for i, g := range r.model {
		if i > 0 && r.chance(5) {
			continue
		}
		span := layout.Span{End: 1 + r.IntN(7)}
		if r.chance(4) {
			span.Skip = r.IntN(span.End)
		}
		if t.offered[g.Name] = span; r.chance(3) {
			span.Skip += r.IntN(span.End - span.Skip + 1)
		}
		if r.plain || !r.chance(6) {
			pulled[g.Name] = span
		}
	}
	r.logf("transfer %d offers %v and pulls %v", t.number, t.offered, pulled)
	early := r.chance(4) // the tickets are written ahead of the offers
	ahead := 200 * ms
	if r.chance(3) {
		t.steps = 1 + r.IntN(4)
	}
	if early && r.chance(4) {
		ahead, t.offerWait = 2*stall, 4*stall
		r.longestWait = t.offerWait
	}
	for _, n := range from {
		h, ticket := n.host, consumer.Ticket{Address: n.address, Key: fmt.Sprint("k", t.number)}
		if early {
			r.mustRunAfter(r.upTo(ahead), func() { h.offer(t, ticket.Key) })
		} else {
			ticket.Incarnation = h.incarnation
			h.offer(t, ticket.Key)
			t.unoffered = t.unoffered || h.frozen
		}
		t.tickets = append(t.tickets, ticket)
	}
	shuffle(r, t.tickets)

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
			r.mustRunAfter(r.upTo(50*ms), func() { h.consume(t, pulled) })
		}
	}
}

func (h *host) offer(t *transfer, key string) {
	t.unoffered = t.unoffered || h.dead
	h.step(func(l *ledger.Ledger) {
		q := h.newRequest(t, false, t.offered)
		if h.vacant || !h.allocate(q) {
			t.unoffered = true
			return
		}
		sofar := q.part(t.steps)
		q.open = t.steps > 0
		// The lease lasts as long as a hold and then a pull renew it.
		if !h.accept(q, l.Producer.Offer(h.caller, q.id, key, sofar.asked(false), producer.Options{Open: q.open}), 2*longTimeout+2*lease) {
			t.unoffered = true
			return
		}
		t.offers = append(t.offers, q)
		h.grow(q, sofar, t.steps)
	})
}

// part writes some of an offer's tokens, or all if no step is left, and returns a request of just those.
// The extents so far are given in was.
func (q *request) part(steps int, was ...extent) *request {
	part := *q
	part.extents = nil
	for i, e := range q.extents {
		if i < len(was) {
			e.span.End = was[i].span.End + q.host.IntN(e.span.End-was[i].span.End+1)
		} else if steps > 0 && q.host.chance(3) {
			break // this group is added later
		} else {
			e.span.End -= q.host.IntN(e.span.End - e.span.Skip + 1)
		}
		part.extents = append(part.extents, e)
	}
	if steps == 0 {
		part.extents = q.extents
	}
	part.vectors(q.host.put)
	return &part
}

func (h *host) grow(q, sofar *request, steps int) {
	if steps == 0 {
		return
	}
	h.mustRunAfter(h.upTo(pick(h.run, []time.Duration{2 * ms, 100 * ms, lease / 2})), func() {
		h.step(func(l *ledger.Ledger) {
			if q.ended || q.orphaned {
				return
			}
			before := sofar.extents
			sofar, q.open = q.part(steps-1, before...), steps > 1
			asked := sofar.asked(false)
			for i, e := range before { // leave out some of the blocks that are offered already
				if e.span.End > e.span.Skip {
					a := &asked[i]
					a.FirstBlock = h.IntN(e.span.End/e.group.BlockSize + 1)
					a.Blocks = a.Blocks[a.FirstBlock:]
				}
			}
			h.logf("%s grows to %v, open: %t", q, asked, q.open)
			if err := l.Producer.Extend(h.caller, q.id, "", asked, producer.Options{Open: q.open}); err != nil {
				h.violated("%s could not grow: %v", q, err)
			}
			h.grow(q, sofar, steps-1)
		})
	})
}

// consume pulls a transfer, perhaps after holding it for longer than the lease.
func (h *host) consume(t *transfer, spans map[string]layout.Span) {
	t.unpulled = t.unpulled || h.dead || h.closing
	h.step(func(l *ledger.Ledger) {
		if h.vacant {
			t.unpulled = true
			return
		}
		q := h.newRequest(t, true, spans)
		t.pulls = append(t.pulls, q)
		if h.faultsOver || h.orderly || !h.chance(4) {
			h.pull(q)
		} else if h.accept(q, l.Consumer.Hold(h.caller, q.id, t.tickets, consumer.Options{Timeout: longTimeout, OfferWait: t.offerWait}), longTimeout) {
			wait := h.upTo(pick(h.run, []time.Duration{10 * ms, 500 * ms, 500 * ms, lease * 3 / 2}))
			h.after(wait, func() { h.step(func(*ledger.Ledger) { h.pull(q) }) })
		}
	})
}

func (h *host) pull(q *request) {
	if q.ended || q.orphaned {
		return
	}
	if !h.allocate(q) {
		q.unpulled, q.cancelled = true, true
		if slices.Contains(h.requests, q) {
			h.ledger.Book.Cancel(h.caller, q.id)
		}
		return
	}
	q.vectors(func(index int, _ uint32) { h.owners[index] = q })
	h.pulled = append(h.pulled, q)
	asked, timeout := q.asked(h.chance(2)), longTimeout
	switch {
	case q.timeout != 0:
		timeout, q.shortTimeout = q.timeout, true
	case !h.faultsOver && h.chance(12):
		timeout, q.shortTimeout = 1+h.upTo(300*ms), true
	case h.slowBetween(h.node, q.from[0]) != nil && h.chance(2):
		timeout, q.shortTimeout = stall+h.upTo(2*stall), true
	}
	h.accept(q, h.ledger.Consumer.Pull(h.caller, q.id, q.tickets, asked, consumer.Options{Timeout: timeout, OfferWait: q.offerWait}), timeout)
}

// takeEvents acts on new events at once, and acknowledges them a little later.
func (h *host) takeEvents() {
	if h.vacant {
		return
	}
	events, err := h.ledger.Book.Events(h.caller)
	if err != nil {
		h.violated("%s: %v", h.node, err)
	}
	for _, e := range events {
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
		q.ended, q.code, q.transport, q.endedAt = true, e.Code, e.Transport, h.now
		h.unfinished--
		h.checkEvent(q, e)

		if e.Code == core.Unfenced {
			h.quarantined += e.Blocks()
		} else if q.allocated {
			q.vectors(func(index int, _ uint32) { h.put(index, 0xdeadbeef) })
			h.release(q)
		}
		h.mustRunAfter(h.upTo(10*ms), func() { h.step(func(l *ledger.Ledger) { h.acknowledge(e.Seq, q) }) })
	}
}

func (h *host) acknowledge(seq uint64, q *request) {
	if !slices.Contains(h.requests, q) { // its engine has died
		return
	}
	if err := h.ledger.Book.Acknowledge(h.caller, seq); err != nil {
		h.violated("%s: %v", h.node, err)
	}
	h.requests = slices.DeleteFunc(h.requests, func(o *request) bool { return o == q })
}

// forgetRequests gives up the requests of a host or an engine that has died.
func (h *host) forgetRequests() {
	for _, q := range slices.Concat(h.requests, h.orphans) {
		if !q.ended {
			q.ended, q.code = true, "died"
			h.unfinished--
		}
	}
}
