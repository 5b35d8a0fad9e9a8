package hosttest

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// waitLimit bounds the wait for an event, on however busy a machine.
const waitLimit = time.Minute

// Calls is the part of host.Host that a sidecar has too: see [Over].
type Calls interface {
	Arena() []byte
	Offer(host.Offer) (host.Ticket, error)
	Hold(host.Hold) error
	Pull(host.Pull) error
	Cancel(id string)
	Next(context.Context) (host.Event, error)
	Status() host.Status
}

// An Engine makes a host's requests as an inference engine would, and checks the bytes of each.
type Engine struct {
	Layout *pattern.Layout

	t         testing.TB
	host      Calls
	name      string
	blockSize int

	mu   sync.Mutex
	free []int
	live map[string]*Request
}

// NewEngine returns an engine that uses the given blocks, in that order. The caller passes each of the
// host's events to End.
func NewEngine(t testing.TB, name string, h Calls, layout *pattern.Layout, blockSize int, blocks []int) *Engine {
	return &Engine{Layout: layout, t: t, host: h, name: name, blockSize: blockSize, free: slices.Clone(blocks), live: map[string]*Request{}}
}

// Poison fills the free blocks with poison, as End does with those of a request.
func (e *Engine) Poison() { e.Layout.Poison(e.host.Arena(), e.Layout.Whole(e.free)) }

// CheckPoison checks the blocks that no request owns, once the host gives no more events.
func (e *Engine) CheckPoison() {
	assert.NoError(e.t, e.Layout.VerifyPoison(e.host.Arena(), e.Layout.Whole(e.free)), "a byte of %s was written that no live request owned", e.name)
}

// CheckIdle checks that every request has had its event, once the host gives no more.
func (e *Engine) CheckIdle() { assert.Empty(e.t, e.live, "requests of %s had no event", e.name) }

// A Prompt is the tokens of a request, wherever they are.
type Prompt struct {
	ID           string
	Seed         uint64
	Skip, Tokens int
	Key          string // of its offers, if the engine picks it
}

var seeds atomic.Uint64

// NewPrompt returns one that ends in mid-block, and takes the faulty plugin a dozen slices.
func NewPrompt() Prompt { return Prompt{ID: rand.Text(), Seed: seeds.Add(1), Tokens: 100} }

// A Request is an offer or a pull on one host.
type Request struct {
	Prompt
	Place   pattern.Request
	Blocks  []int         // the table, less its entries of -1
	Tickets []host.Ticket // an offer's own, or those that a pull was given

	Ended chan struct{}
	// These are set by then.
	Event   host.Event
	Written bool // its tokens held anything but poison

	engine *Engine
}

// Reserve takes blocks for p, and expects its event.
func (e *Engine) Reserve(p Prompt) *Request {
	e.mu.Lock()
	defer e.mu.Unlock()
	count := e.Layout.BlocksFor(p.Tokens)
	skipped := p.Skip / e.blockSize
	if p.Skip == p.Tokens {
		skipped = count
	}
	require.GreaterOrEqual(e.t, len(e.free), count-skipped, "the test's cache is too small")
	r := &Request{Prompt: p, engine: e, Blocks: slices.Clone(e.free[:count-skipped]), Ended: make(chan struct{})}
	r.Place = pattern.Request{Seed: p.Seed, SkipTokens: p.Skip, Tokens: p.Tokens, Blocks: append(slices.Repeat([]int{-1}, skipped), r.Blocks...)}
	e.free, e.live[p.ID] = e.free[count-skipped:], r
	return r
}

// End checks an event and reuses its blocks at once, as an engine may.
func (e *Engine) End(event host.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	r := e.live[event.ID]
	if !assert.NotNil(e.t, r, "an event for no live request: %+v", event) {
		return
	}
	r.Event, r.Written = event, e.Layout.VerifyPoison(e.host.Arena(), r.Place) != nil
	if event.Op == "pull" && event.OK() {
		assert.NoError(e.t, e.Layout.Verify(e.host.Arena(), r.Place), "a pull ended ok with the wrong bytes")
		assert.Equal(e.t, e.Layout.Bytes(r.Place), event.Bytes)
	}
	assert.Equal(e.t, event.OK(), event.Cause == "", "a failure, and only a failure, has a cause: %+v", event)
	e.Layout.Poison(e.host.Arena(), r.Place)
	e.free = append(e.free, r.Blocks...)
	delete(e.live, event.ID)
	close(r.Ended)
}

// StartOffer offers a new prompt.
func (e *Engine) StartOffer() *Request { return e.OfferOf(NewPrompt()) }

// OfferOf writes a prompt to free blocks, and offers them.
func (e *Engine) OfferOf(p Prompt) *Request {
	e.t.Helper()
	r := e.Reserve(p)
	e.Layout.Fill(e.host.Arena(), r.Place)
	ticket, err := e.host.Offer(host.Offer{ID: p.ID, Blocks: r.Place.Blocks, SkipTokens: p.Skip, Tokens: p.Tokens, Key: p.Key})
	require.NoError(e.t, err)
	r.Tickets = []host.Ticket{ticket}
	return r
}

// StartPull pulls all of what the offers, one from each rank, have.
func (e *Engine) StartPull(offers ...*Request) *Request {
	return e.PullOf(offers[0].Prompt, TicketsOf(offers)...)
}

// PullOf pulls a prompt into free blocks.
func (e *Engine) PullOf(p Prompt, tickets ...host.Ticket) *Request {
	r := e.Reserve(p)
	r.Tickets = tickets
	return r.Pull()
}

// StartHold holds the offers. Request.Pull continues it.
func (e *Engine) StartHold(offers ...*Request) *Request {
	e.t.Helper()
	r := e.Reserve(offers[0].Prompt)
	r.Tickets = TicketsOf(offers)
	require.NoError(e.t, e.host.Hold(host.Hold{ID: r.ID, Tickets: r.Tickets}))
	return r
}

// Pull starts the pull of a request that has its blocks and tickets.
func (r *Request) Pull() *Request {
	r.engine.t.Helper()
	require.NoError(r.engine.t, r.engine.host.Pull(host.Pull{ID: r.ID, Tickets: r.Tickets, Blocks: r.Place.Blocks, SkipTokens: r.Skip, Tokens: r.Tokens}))
	return r
}

// TicketsOf returns the tickets of all the offers.
func TicketsOf(offers []*Request) (tickets []host.Ticket) {
	for _, o := range offers {
		tickets = append(tickets, o.Tickets...)
	}
	return tickets
}

// Cancel cancels the request.
func (r *Request) Cancel() { r.engine.host.Cancel(r.ID) }

// InMidRead waits until a pull's first bytes have landed. The faulty plugin's Pause holds back the rest.
func (r *Request) InMidRead() *Request {
	r.engine.t.Helper()
	testkit.Eventually(r.engine.t, "the read has begun", func() bool {
		r.IsLive()
		return r.engine.Layout.VerifyPoison(r.engine.host.Arena(), r.Place) != nil
	})
	return r
}

// IsLive fails the test if the request has ended.
func (r *Request) IsLive() {
	r.engine.t.Helper()
	select {
	case <-r.Ended:
		require.FailNow(r.engine.t, "a request ended too soon", "%+v", r.Event)
	default:
	}
}

// Wait returns the event.
func (r *Request) Wait() host.Event {
	r.engine.t.Helper()
	select {
	case <-r.Ended:
	case <-time.After(waitLimit):
		require.FailNow(r.engine.t, "no event on "+r.engine.name)
	}
	return r.Event
}

// EndsOK waits for the event, which must be ok.
func (r *Request) EndsOK() *Request {
	r.engine.t.Helper()
	require.True(r.engine.t, r.Wait().OK(), "%+v", r.Event)
	return r
}

// FailsAs waits for an event with that code, and a cause that matches a regular expression.
func (r *Request) FailsAs(code host.Code, cause string) *Request {
	r.engine.t.Helper()
	require.Equal(r.engine.t, code, r.Wait().Code, "%+v", r.Event)
	require.Regexp(r.engine.t, cause, r.Event.Cause)
	return r
}
