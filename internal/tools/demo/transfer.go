package demo

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// An engine stands in for an inference engine, with its host as a sidecar.
type engine struct {
	*rig.Host
	layout *pattern.Layout
	config host.Config
	plugin *os.Process
}

func newEngine(ctx context.Context, program, dir string, config host.Config) (*engine, error) {
	layout, err := rig.Layout(config.Cache)
	if err != nil {
		return nil, err
	}
	h, err := rig.Start(ctx, program, dir, config)
	if err != nil {
		return nil, err
	}
	e := &engine{Host: h, layout: layout, config: config}
	e.plugin, err = h.Plugin(ctx, 0)
	return e, err
}

// close may be called on an engine that was never started.
func (e *engine) close() error {
	if e == nil {
		return nil
	}
	return e.Close()
}

// use reloads the host with these transports.
func (e *engine) use(ctx context.Context, transports ...string) error {
	e.config.Transports = nil
	for _, name := range transports {
		e.config.Transports = append(e.config.Transports, host.Transport{Name: name})
	}
	return e.Reconfigure(ctx, e.config)
}

// place scatters a request over the cache.
func (e *engine) place(seed uint64, tokens int) pattern.Request {
	return pattern.Request{Seed: seed, Tokens: tokens, Blocks: rand.Perm(e.config.Cache.Blocks)[:e.layout.BlocksFor(tokens)]}
}

// next returns the engine's next event.
func (e *engine) next(ctx context.Context) (api.Event, error) {
	select {
	case event, ok := <-e.Endings():
		if !ok {
			return event, errors.New("a host died: " + e.LastWords())
		}
		return event, nil
	case <-ctx.Done():
		return api.Event{}, ctx.Err()
	}
}

// A transfer is one request on its way from prefill to decode.
type transfer struct {
	id       string
	from, to *engine
	target   pattern.Request
	bytes    int

	began, endedAt time.Time
	ended          chan struct{} // closed once pull and err are set
	pull, offer    api.Event
	err            error
}

// begin makes up a request's cache, offers it and starts the pull.
func (d *demo) begin(ctx context.Context, tokens int) (*transfer, error) {
	seed := rand.Uint64()
	t := &transfer{id: fmt.Sprint("request ", d.requests+1), from: d.prefill, to: d.decode, ended: make(chan struct{})}
	source := t.from.place(seed, tokens)
	t.target = t.to.place(seed, tokens)
	t.bytes = t.to.layout.Bytes(t.target)
	t.from.layout.Fill(t.from.Arena(), source)
	t.to.layout.Poison(t.to.Arena(), t.target)

	id := fmt.Sprint(seed)
	ticket, err := t.from.Offer(ctx, api.Offer{ID: id, Blocks: source.Blocks, Tokens: tokens})
	if err != nil {
		return nil, fmt.Errorf("offering %s: %w", t.id, err)
	}
	t.began = time.Now()
	if err := t.to.Pull(ctx, api.Pull{ID: id, Tickets: []api.Ticket{ticket}, Blocks: t.target.Blocks}); err != nil {
		return nil, fmt.Errorf("pulling %s: %w", t.id, err)
	}
	go func() {
		defer close(t.ended)
		t.pull, t.err = t.to.next(ctx)
		t.endedAt = time.Now()
	}()
	return t, nil
}

func (t *transfer) progress() float64 { return t.to.layout.Progress(t.to.Arena(), t.target) }

// finish waits for both sides' events and, if the pull ended ok, verifies its bytes.
func (t *transfer) finish(ctx context.Context) (err error) {
	if <-t.ended; t.err != nil {
		return t.err
	}
	if t.offer, err = t.from.next(ctx); err != nil || !t.pull.OK() {
		return err
	}
	if err := t.to.layout.Verify(t.to.Arena(), t.target); err != nil {
		return fmt.Errorf("%s ended ok, but %w", t.id, err)
	}
	return nil
}

func (t *transfer) String() string {
	return fmt.Sprintf("%s  %4d tokens  %9s", t.id, t.target.Tokens, arena.Size(t.bytes))
}
