package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// smallPullGap spreads a round's small pulls over its large ones.
const smallPullGap = time.Millisecond

// A consumer is the side that pulls, times and verifies.
type consumer struct {
	*setup
	transport    string
	producer     *link
	limitSupport LimitSupport
	engine       *engine

	waiting   sync.Map // a request's id to the channel that takes its events
	listening sync.WaitGroup
}

// A timedEvent is one rank's event, and when the engine received it.
type timedEvent struct {
	host.Event
	at time.Time
}

// A pull is a part that is ready to be moved.
type pull struct {
	index   int // of its request
	tokens  placement
	tickets []host.Ticket

	began time.Time
	took  time.Duration
}

// A roundResult is a round that has been moved and verified.
type roundResult struct {
	pulls []*pull
	small []time.Duration // of the small pulls that began while large ones ran
	took  time.Duration
	Usage
}

// listen passes on the ranks' events, until the hosts close.
func (c *consumer) listen() {
	for _, k := range c.engine.ranks {
		c.listening.Go(func() {
			for {
				event, err := k.Next(context.Background())
				at := time.Now()
				if err != nil {
					return
				}
				if events, ok := c.waiting.Load(event.ID); ok {
					events.(chan timedEvent) <- timedEvent{event, at}
				}
			}
		})
	}
}

func (c *consumer) runRound(ctx context.Context, r round, withSmall bool) (o roundResult, err error) {
	tracks, small, err := c.prepare(ctx, r, withSmall)
	if err != nil {
		return o, err
	}
	before, err := c.usage(ctx)
	if err != nil {
		return o, err
	}

	var large, background errgroup.Group
	began := time.Now()
	for _, track := range tracks {
		o.pulls = append(o.pulls, track...)
		large.Go(func() error { return c.runTrack(ctx, track, 0) })
	}
	background.Go(func() error { return c.runTrack(ctx, small, smallPullGap) })
	err = large.Wait()
	o.took = time.Since(began)
	if err := errors.Join(err, background.Wait()); err != nil {
		return o, err
	}

	if o.Usage, err = c.usage(ctx); err != nil {
		return o, err
	}
	o.CPU -= before.CPU
	for _, p := range small {
		if p.began.Sub(began) < o.took {
			o.small = append(o.small, p.took)
		}
	}
	if err := c.producer.call(ctx, "Settle", 0, nil); err != nil {
		return o, err
	}
	return o, c.verify(append(small, o.pulls...))
}

// prepare has the producer fill and offer a round, and finds blocks for it here. Every part has
// contents of its own, so nothing that is left from an earlier round can pass for it.
func (c *consumer) prepare(ctx context.Context, r round, withSmall bool) (tracks [][]*pull, small []*pull, err error) {
	c.engine.shuffle()
	var all []*pull
	var orders []Order
	add := func(p part, engine int) *pull {
		order := Order{Request: p.Request, Engine: engine, Seed: rand.Uint64(), State: p.last}
		orders = append(orders, order)
		all = append(all, &pull{index: p.index, tokens: c.engine.place(order)})
		return all[len(all)-1]
	}
	tracks = make([][]*pull, len(r))
	for i, track := range r {
		for _, p := range track {
			tracks[i] = append(tracks[i], add(p, i%c.Peers))
		}
	}
	for withSmall && len(small) < smallPulls {
		small = append(small, add(part{Request: Request{Tokens: c.Consumer.BlockSize}}, 0))
	}

	var tickets [][]host.Ticket
	if err := c.producer.call(ctx, "Offer", orders, &tickets); err != nil {
		return nil, nil, err
	}
	for i, p := range all {
		p.tickets = tickets[i]
	}
	return tracks, small, nil
}

func (c *consumer) runTrack(ctx context.Context, track []*pull, gap time.Duration) error {
	for _, p := range track {
		time.Sleep(gap)
		if err := c.pull(ctx, p); err != nil {
			return fmt.Errorf("request %d: %w", p.index+1, err)
		}
	}
	return nil
}

// pull times p from the first rank's call to the last rank's event.
func (c *consumer) pull(ctx context.Context, p *pull) error {
	plain, groups := c.engine.extents(p.tokens)
	request := host.Pull{
		ID: requestID(p.tokens[0].Seed), Tickets: p.tickets,
		Blocks: plain.Blocks, Tokens: plain.Tokens, SkipTokens: plain.SkipTokens, Groups: groups,
	}
	events := make(chan timedEvent, len(c.engine.ranks))
	c.waiting.Store(request.ID, events)
	defer c.waiting.Delete(request.ID)

	p.began = time.Now()
	for _, k := range c.engine.ranks {
		if err := k.Pull(request); err != nil {
			return err
		}
	}
	for range c.engine.ranks {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case e := <-events:
			if !e.OK() {
				return fmt.Errorf("its pull failed as %s: %s", e.Code, e.Cause)
			}
			p.took = max(p.took, e.at.Sub(p.began))
		}
	}
	return nil
}

func (c *consumer) verify(pulls []*pull) error {
	verifying := newWorkerGroup()
	for _, p := range pulls {
		c.engine.forEachChunk(verifying, p.tokens, (*pattern.Layout).Verify)
	}
	return verifying.Wait()
}

// usage adds up both sides.
func (c *consumer) usage(ctx context.Context) (Usage, error) {
	var theirs Usage
	err := c.producer.call(ctx, "Usage", 0, &theirs)
	ours := engineSet{c.engine}.usage()
	return Usage{CPU: ours.CPU + theirs.CPU, PluginBytes: max(ours.PluginBytes, theirs.PluginBytes)}, err
}
