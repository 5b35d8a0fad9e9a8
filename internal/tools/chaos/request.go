package chaos

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// A request is one prompt's cache on its way along a route: an offer on each of the producer's
// ranks and a pull on each of the consumer's.
type request struct {
	id            string
	route         route
	offers, pulls []*part

	timeoutMS int
	steps     int // in which its offers grow after the pulls have begun, if they are open
	// failureExpected is set when we cancel it or give it a tiny timeout, so it may fail with no fault.
	failureExpected atomic.Bool
	began           time.Time
	submitted       atomic.Pointer[time.Time] // when its last call returned
}

// groups returns the groups that both engines have.
func (r route) groups() []string {
	if r.from[0].hybrid() && r.to[0].hybrid() {
		return allGroups
	}
	return allGroups[:1]
}

// newRequest takes blocks on every rank of a route and fills the producer's, which offers all its
// groups. The consumer pulls those given, or all that it can. It returns nil if one of the hosts is down.
func (c *campaign) newRequest(r route, skip, tokens int, pulled ...string) *request {
	if pulled == nil {
		pulled = r.groups()
	}
	seed := c.requests.Add(1)
	q := &request{id: fmt.Sprint("r", seed), route: r}
	var parts []*part
	for _, n := range r.nodes() {
		groups := pulled
		if n.produces {
			groups = allGroups
		}
		l := newPart(n.incarnation.Load(), pattern.Request{Seed: seed, SkipTokens: skip, Tokens: tokens}, groups)
		if l == nil {
			withdraw(parts)
			return nil
		}
		parts = append(parts, l)
	}
	q.offers, q.pulls = parts[:len(r.from)], parts[len(r.from):]
	for _, l := range q.offers {
		l.fill(1, 1)
	}
	return q
}

// submit makes the request's calls. Each part then ends by itself.
func (c *campaign) submit(q *request) {
	q.began = time.Now()
	defer func() { q.submitted.Store(new(time.Now())) }()
	var tickets []api.Ticket
	for i, l := range q.offers {
		accepted := c.call(q, l, func(ctx context.Context) error {
			ticket, err := l.engine.Offer(ctx, l.offerAt(q, 0))
			tickets = append(tickets, ticket)
			return err
		})
		if !accepted {
			c.cancel(q, q.offers[:i]...)
			withdraw(slices.Concat(q.offers[i+1:], q.pulls))
			return
		}
	}

	var ranks sync.WaitGroup // side by side, so that a frozen one does not hold up the other
	for _, l := range q.pulls {
		ranks.Go(func() {
			c.call(q, l, func(ctx context.Context) error {
				plain, groups := l.extents(1, 1)
				return l.engine.Pull(ctx, api.Pull{
					ID: q.id, Tickets: tickets, Blocks: plain.Blocks, SkipTokens: plain.SkipTokens, Tokens: plain.Tokens,
					Groups: groups, TimeoutMS: q.timeoutMS,
				})
			})
		})
	}
	for _, l := range q.offers {
		ranks.Go(func() { c.grow(q, l) })
	}
	ranks.Wait()
}

// grow takes an open offer through its steps. If it has ended meanwhile, its event is judged.
func (c *campaign) grow(q *request, l *part) {
	for step := 1; step <= q.steps; step++ {
		time.Sleep(c.Stall / 100)
		ctx, cancel := c.waitContext()
		err := l.engine.Extend(ctx, l.offerAt(q, step))
		if cancel(); api.Code(err) == api.Invalid {
			c.tally.broken(needlessFailure, "%s refused to extend %s: %v", l.name(), q.id, err)
		}
	}
}

// submitAll submits requests side by side.
func (c *campaign) submitAll(requests []*request) {
	var calls sync.WaitGroup
	for _, q := range requests {
		calls.Go(func() { c.submit(q) })
	}
	calls.Wait()
}

// call starts a part, and reports whether the host took it.
func (c *campaign) call(q *request, l *part, do func(context.Context) error) bool {
	ctx, cancel := c.waitContext()
	event := l.engine.expect(q.id)
	err := do(ctx)
	l.acceptedAt = time.Now()
	c.running.Go(func() {
		defer cancel()
		defer close(l.ended)
		if api.Code(err) != "" && l.engine.life.Err() == nil {
			c.tally.broken(needlessFailure, "%s refused %s: %v", l.name(), q.id, err)
			l.release()
			return
		}
		select {
		case l.event = <-event:
			c.checkEvent(q, l)
		case <-l.engine.replaced: // and the new engine writes to the blocks at once
			l.release()
		case <-l.incarnation.Exited():
			l.abandon()
		case <-ctx.Done():
			c.tally.broken(missingEvent, "%s did not end %s within %s (the call's error: %v)", l.name(), q.id, c.waitTimeout(), err)
			l.release()
		}
	})
	return err == nil
}

// cancel asks the hosts of some parts to end the request.
func (c *campaign) cancel(q *request, parts ...*part) {
	q.failureExpected.Store(true)
	ctx, cancel := c.waitContext()
	defer cancel()
	for _, l := range parts {
		_ = l.engine.Cancel(ctx, q.id) // a host that is down has nothing to cancel
	}
}

// wait returns when the request's pulls have ended, and reports whether all did so ok.
func (q *request) wait() bool {
	ok := true
	for _, l := range q.pulls {
		<-l.ended
		ok = ok && l.event.OK()
	}
	return ok
}

// on returns the request's part on n.
func (q *request) on(n *node) *part {
	return slices.Concat(q.offers, q.pulls)[slices.Index(q.route.nodes(), n)]
}
