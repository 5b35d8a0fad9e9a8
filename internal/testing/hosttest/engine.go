package e2e

import (
	"crypto/rand"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// A prompt is the tokens of a request, wherever they are.
type prompt struct {
	id           string
	seed         uint64
	skip, tokens int
	key          string // of its offers, if the engine picks it
}

var seeds atomic.Uint64

// newPrompt returns one that ends in mid-block, and takes the faulty plugin a dozen slices.
func newPrompt() prompt { return prompt{id: rand.Text(), seed: seeds.Add(1), tokens: 100} }

// A request is an offer or a pull on one host.
type request struct {
	prompt
	node    *node
	place   pattern.Request
	blocks  []int         // the table, less its entries of -1
	tickets []host.Ticket // an offer's own, or those that a pull was given

	ended chan struct{}
	// These are set by then.
	event   host.Event
	written bool // its tokens held anything but poison
}

// reserve takes blocks for p, and expects its event.
func (n *node) reserve(p prompt) *request {
	n.mu.Lock()
	defer n.mu.Unlock()
	count := n.layout.BlocksFor(p.tokens)
	skipped := p.skip / n.config.Cache.BlockSize
	if p.skip == p.tokens {
		skipped = count
	}
	require.GreaterOrEqual(n.t, len(n.free), count-skipped, "the test's cache is too small")
	r := &request{prompt: p, node: n, blocks: slices.Clone(n.free[:count-skipped]), ended: make(chan struct{})}
	r.place = pattern.Request{Seed: p.seed, SkipTokens: p.skip, Tokens: p.tokens, Blocks: append(slices.Repeat([]int{-1}, skipped), r.blocks...)}
	n.free, n.live[p.id] = n.free[count-skipped:], r
	return r
}

// end checks an event and reuses its blocks at once, as an engine may.
func (n *node) end(e host.Event) {
	n.mu.Lock()
	defer n.mu.Unlock()
	r := n.live[e.ID]
	if !assert.NotNil(n.t, r, "an event for no live request: %+v", e) {
		return
	}
	r.event, r.written = e, n.layout.VerifyPoison(n.Arena(), r.place) != nil
	if e.Op == "pull" && e.OK() {
		assert.NoError(n.t, n.layout.Verify(n.Arena(), r.place), "a pull ended ok with the wrong bytes")
		assert.Equal(n.t, n.layout.Bytes(r.place), e.Bytes)
	}
	assert.Equal(n.t, e.OK(), e.Cause == "", "a failure, and only a failure, has a cause: %+v", e)
	n.layout.Poison(n.Arena(), r.place)
	n.free = append(n.free, r.blocks...)
	delete(n.live, e.ID)
	close(r.ended)
}

// offer offers a new prompt.
func (n *node) offer() *request { return n.offerOf(newPrompt()) }

func (n *node) offerOf(p prompt) *request {
	n.t.Helper()
	r := n.reserve(p)
	n.layout.Fill(n.Arena(), r.place)
	ticket, err := n.Offer(host.Offer{ID: p.id, Blocks: r.place.Blocks, SkipTokens: p.skip, Tokens: p.tokens, Key: p.key})
	require.NoError(n.t, err)
	r.tickets = []host.Ticket{ticket}
	return r
}

// pull pulls all of what the offers, one from each rank, have.
func (n *node) pull(offers ...*request) *request {
	return n.pullOf(offers[0].prompt, ticketsOf(offers)...)
}

func (n *node) pullOf(p prompt, tickets ...host.Ticket) *request {
	r := n.reserve(p)
	r.tickets = tickets
	return r.pull()
}

func (n *node) hold(offers ...*request) *request {
	n.t.Helper()
	r := n.reserve(offers[0].prompt)
	r.tickets = ticketsOf(offers)
	require.NoError(n.t, n.Hold(host.Hold{ID: r.id, Tickets: r.tickets}))
	return r
}

// pull starts the pull of a request that has its blocks and tickets.
func (r *request) pull() *request {
	r.node.t.Helper()
	require.NoError(r.node.t, r.node.Pull(host.Pull{ID: r.id, Tickets: r.tickets, Blocks: r.place.Blocks, SkipTokens: r.skip, Tokens: r.tokens}))
	return r
}

func ticketsOf(offers []*request) (tickets []host.Ticket) {
	for _, o := range offers {
		tickets = append(tickets, o.tickets...)
	}
	return tickets
}

func (r *request) cancel() { r.node.Cancel(r.id) }

// inMidRead waits until a pull's first bytes have landed. The faulty plugin's Pause holds back the rest.
func (r *request) inMidRead() *request {
	r.node.t.Helper()
	testkit.Eventually(r.node.t, "the read has begun", func() bool {
		r.isLive()
		return r.node.layout.VerifyPoison(r.node.Arena(), r.place) != nil
	})
	return r
}

func (r *request) isLive() {
	r.node.t.Helper()
	select {
	case <-r.ended:
		require.FailNow(r.node.t, "a request ended too soon", "%+v", r.event)
	default:
	}
}

func (r *request) wait() host.Event {
	r.node.t.Helper()
	select {
	case <-r.ended:
	case <-time.After(waitLimit):
		require.FailNow(r.node.t, "no event on "+r.node.config.Name)
	}
	return r.event
}

func (r *request) endsOK() *request {
	r.node.t.Helper()
	require.True(r.node.t, r.wait().OK(), "%+v", r.event)
	return r
}

// failsAs waits for an event with that code, and a cause that matches a regular expression.
func (r *request) failsAs(code host.Code, cause string) *request {
	r.node.t.Helper()
	require.Equal(r.node.t, code, r.wait().Code, "%+v", r.event)
	require.Regexp(r.node.t, cause, r.event.Cause)
	return r
}

// works moves a new request, which must succeed at the first try.
func works(producer, consumer *node) {
	consumer.t.Helper()
	offer := producer.offer()
	consumer.pull(offer).endsOK()
	offer.endsOK()
}

func awaitExit(t testing.TB, p *os.Process) {
	t.Helper()
	testkit.Eventually(t, "the process has ended", func() bool { return !procfs.Runs(p.Pid) })
}
