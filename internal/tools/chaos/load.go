package chaos

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"
)

const (
	// smallTokens is the most that a request of the steady load has.
	smallTokens = 200
	// meanPause is between one such request and the next on the same route.
	meanPause = 160 * time.Millisecond
)

// warmUp opens every connection, and notes what each process then holds.
func (c *campaign) warmUp() error {
	for _, r := range c.routes {
		if err := c.probe(r, victimTokens); err != nil {
			return err
		}
	}
	for _, n := range c.nodes {
		var err error
		if n.baseline, err = usageOf(n); err != nil {
			return err
		}
	}
	return nil
}

// startLoad keeps small requests going on every route until stop has returned.
func (c *campaign) startLoad() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var routes sync.WaitGroup
	for i, r := range c.routes {
		rng := rand.New(rand.NewPCG(c.Seed, uint64(i)+1))
		routes.Go(func() {
			for {
				select {
				case <-ctx.Done():
					return
				case <-time.After(time.Duration(rng.Int64N(int64(2 * meanPause)))):
					c.quiet.RLock()
					c.ordinaryRequest(r, rng)
					c.quiet.RUnlock()
				}
			}
		})
	}
	return func() {
		cancel()
		routes.Wait()
	}
}

// ordinaryRequest makes a request that ends in part of a block, and often starts in one. Half
// pull only some of the groups, and a third have open offers. A few are given up at about the time that they finish.
func (c *campaign) ordinaryRequest(r route, rng *rand.Rand) {
	tokens := 1 + rng.IntN(smallTokens)
	groups := slices.Clone(r.groups())
	rng.Shuffle(len(groups), func(i, j int) { groups[i], groups[j] = groups[j], groups[i] })
	q := c.newRequest(r, rng.IntN(2)*rng.IntN(tokens), tokens, groups[rng.IntN(2)*rng.IntN(len(groups)):]...)
	if q == nil {
		return
	}
	if rng.IntN(3) == 0 {
		q.steps = 1 + rng.IntN(4)
	}
	roll := rng.IntN(30)
	if roll == 0 {
		q.timeoutMS = 1
		q.failureExpected.Store(true)
	}
	c.submit(q)
	switch roll {
	case 1:
		c.cancel(q, q.pulls...)
	case 2:
		c.cancel(q, q.offers...)
	}
	q.wait()
}
