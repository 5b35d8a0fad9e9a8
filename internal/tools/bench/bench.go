// Package bench measures a transport as an engine sees it: between two processes, on the public
// host API, from the Pull call to its event.
//
// A run goes in rounds. The producer fills shuffled blocks and offers them, the consumer pulls
// them, and then it verifies every byte. Only the pulls are timed. Between rounds the same memory
// is moved with no protocol at all, which gives the limit that the result is read against.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/internal/tools/bench/limit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

const (
	// The limit is measured between minLimitRuns and maxLimitRuns times, spread over the run.
	minLimitRuns, maxLimitRuns = 5, 24
	emptyCalls                 = 500
)

// Run measures one transport. If wrong bytes arrive, it returns a result that is not Verified
// along with the error.
func Run(ctx context.Context, transport string, o Options) (result Result, err error) {
	s, err := newSetup(o)
	if err != nil {
		return result, err
	}
	stopProfile, err := o.profile("consumer", transport)
	if err != nil {
		return result, err
	}
	defer func() { err = errors.Join(err, stopProfile()) }()

	c := &consumer{setup: s, transport: transport}
	if o.Connect != "" {
		c.producer, err = dialProducer(ctx, o)
	} else {
		c.producer, err = startChild(o)
	}
	if err != nil {
		return result, err
	}
	// An error from cleaning up would only obscure the one that caused it.
	defer func() { err = cmp.Or(err, c.producer.close(ctx)) }()

	ours, err := openEngines(ctx, "consumer", c.producer.ip, EngineConfig{transport, s.consumer, 1, o.Checksum}, o.Local)
	if err != nil {
		return result, fmt.Errorf("%w: %w", ErrStart, err)
	}
	c.engine = ours[0]
	c.listen()
	defer c.listening.Wait()
	defer func() { err = cmp.Or(err, ours.close()) }()

	var theirs Opened
	if err := c.producer.call(ctx, "Open", EngineConfig{transport, s.producer, o.Peers, o.Checksum}, &theirs); err != nil {
		return result, err
	}
	if theirs.StartError != "" {
		return result, fmt.Errorf("the producer: %w: %s", ErrStart, theirs.StartError)
	}
	c.limitSupport = theirs.Limits
	return c.measure(ctx)
}

// measurements collects the figures of the rounds so far.
type measurements struct {
	rounds   []sample
	requests []time.Duration
	small    []time.Duration
	limits   map[string][]sample
	Usage

	restarted, warm, emptyCalls []time.Duration
}

func (c *consumer) measure(ctx context.Context) (Result, error) {
	t := &measurements{requests: make([]time.Duration, len(c.Requests)), limits: map[string][]sample{}}
	err := c.runRounds(ctx, t)
	if err == nil {
		err = c.runRestarts(ctx, t)
	}
	if err == nil {
		bounded, cancel := context.WithTimeout(ctx, waitTimeout)
		defer cancel()
		t.emptyCalls, err = limit.EmptyCalls(bounded, c.limitSupport.EmptyCalls, emptyCalls)
	}
	if errors.As(err, new(*pattern.Mismatch)) {
		return Result{Transport: c.transport}, fmt.Errorf("a pull ended ok with the wrong bytes: %w", err)
	}
	if err != nil {
		return Result{}, err
	}
	return c.result(t), nil
}

func (c *consumer) runRounds(ctx context.Context, t *measurements) error {
	// The first round is run twice: once to say hello, connect and touch the memory.
	if _, err := c.runRound(ctx, c.rounds[0], false); err != nil {
		return err
	}
	all, done := c.bytes(c.rounds...), 0
	limits := min(max(len(c.rounds), minLimitRuns), maxLimitRuns)
	for i, r := range c.rounds {
		o, err := c.runRound(ctx, r, c.SmallPulls)
		if err != nil {
			return err
		}
		t.rounds = append(t.rounds, sample{c.bytes(r), o.took})
		t.small = append(t.small, o.small...)
		t.CPU, t.PluginBytes = t.CPU+o.CPU, max(t.PluginBytes, o.PluginBytes)
		for _, p := range o.pulls {
			t.requests[p.index] += p.took
		}
		for range (i+1)*limits/len(c.rounds) - i*limits/len(c.rounds) {
			if err := c.measureLimit(ctx, c.bytes(r), t.limits); err != nil {
				return err
			}
		}
		if done += c.bytes(r); c.Progress != nil {
			c.Progress(done, all)
		}
	}
	return nil
}

// runRestarts times the run's first pull on new plugins, and then again on the same ones.
func (c *consumer) runRestarts(ctx context.Context, t *measurements) error {
	first := round{c.rounds[0][0][:1]}
	for range c.Restarts {
		if err := cmp.Or(c.producer.call(ctx, "RestartPlugins", 0, nil), engineSet{c.engine}.restartPlugins(ctx)); err != nil {
			return err
		}
		for _, times := range []*[]time.Duration{&t.restarted, &t.warm} {
			o, err := c.runRound(ctx, first, false)
			if err != nil {
				return err
			}
			*times = append(*times, o.pulls[0].took)
		}
	}
	return nil
}

func (c *consumer) result(t *measurements) Result {
	sum := total(t.rounds)
	r := Result{
		Transport: c.transport, Detail: c.engine.ranks[0].plugin().Detail,
		HugePages: !slices.ContainsFunc(c.engine.ranks, func(k rank) bool { return !k.Status().HugePages }),
		Requests:  len(c.Requests), Bytes: sum.bytes, Seconds: sum.took.Seconds(), GBps: medianRate(t.rounds),
		Limits: map[string]float64{}, LimitPiece: c.pieceBytes, RoundTrip: percentile(t.emptyCalls, 50),
		P50: percentile(t.requests, 50), P99: percentile(t.requests, 99),
		SmallPulls: len(t.small), SmallP50: percentile(t.small, 50), SmallP99: percentile(t.small, 99),
		RestartP50: percentile(t.restarted, 50), WarmP50: percentile(t.warm, 50),
		CPUPerGB: float64(t.CPU) / float64(sum.bytes), PluginMiB: float64(t.PluginBytes) / (1 << 20),
		Verified: true,
	}
	for method, samples := range t.limits {
		if r.Limits[method] = medianRate(samples); r.Limits[method] > r.LimitGBps {
			r.Limit, r.LimitGBps = method, r.Limits[method]
		}
	}
	return r
}
