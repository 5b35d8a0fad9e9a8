package chaos

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// A part is a request's part on one host: an offer or a pull, and its blocks.
type part struct {
	incarnation *incarnation
	layout      *pattern.Layout
	tokens      pattern.Request
	blocks      []int // its block table, less the entries that are -1

	acceptedAt time.Time // when its call returned

	ended   chan struct{} // closed when its blocks have been poisoned and given back
	event   api.Event     // zero if it has had none
	endedAt time.Time

	mu       sync.Mutex
	returned bool // the blocks are no longer ours to look at
}

// newPart takes blocks for tokens. It returns nil if the host is down.
func newPart(on *incarnation, tokens pattern.Request) *part {
	l := &part{incarnation: on, layout: on.node.layout, tokens: tokens, ended: make(chan struct{})}
	skipped := tokens.SkipTokens / on.node.config.Cache.BlockSize
	if l.blocks = on.blocks.take(l.layout.BlocksFor(tokens.Tokens) - skipped); l.blocks == nil {
		return nil
	}
	l.tokens.Blocks = append(slices.Repeat([]int{-1}, skipped), l.blocks...)
	return l
}

func (l *part) name() string { return l.incarnation.node.name() }

// progress estimates how much of a pull has landed.
func (l *part) progress() float64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.returned {
		return 1
	}
	return l.layout.Progress(l.incarnation.Arena(), l.tokens)
}

// checkEvent checks a part's event, and at once takes the blocks back as an engine may.
func (c *campaign) checkEvent(q *request, l *part) {
	l.endedAt = time.Now()
	e, pull := l.event, !l.incarnation.node.produces
	what := fmt.Sprintf("the %s %s on %s", e.Op, q.id, l.name())
	if pull {
		c.tally.pulled(e.OK())
		c.checkDeadline(q, l, what)
	}

	switch {
	case e.OK() && pull:
		if err := l.verify(); err != nil {
			c.tally.broken(wrongBytes, "%s ended ok, but %v", what, err)
		}
		if want := l.layout.Bytes(l.tokens); e.Bytes == nil || *e.Bytes != want {
			c.tally.broken(wrongEvent, "%s does not say that it wrote %d bytes", what, want)
		}
	case e.OK():
	case e.Code == "" || e.Cause == "":
		c.tally.broken(wrongEvent, "%s failed with no code or no cause: %+v", what, e)
	case pull && !slices.Equal(slices.Sorted(slices.Values(e.InvalidBlocks)), slices.Sorted(slices.Values(l.blocks))):
		c.tally.broken(wrongEvent, "%s failed, and its invalid_blocks are not its blocks", what)
	case !q.failureExpected.Load():
		// A pull needs its own host and the producer's. An offer also needs every reader.
		needs := append(slices.Clone(q.route.from), l.incarnation.node)
		if !pull {
			needs = q.route.nodes()
		}
		c.classifier.failed(failure{
			span: span{q.began, l.endedAt}, needs: needs, what: fmt.Sprintf("%s failed as %s: %s", what, e.Code, e.Cause),
			slowSubmit: cmp.Or(q.submitted.Load(), &l.endedAt).Sub(q.began) > c.Stall/3,
		})
	}

	if e.Code == string(host.CodeUnfenced) {
		l.abandon()
	} else {
		l.release()
	}
}

// checkDeadline checks that a pull's event came within its timeout plus the time to stop its read.
// No fault excuses a delay, but for a host that we froze the clock starts when it was resumed.
func (c *campaign) checkDeadline(q *request, l *part, what string) {
	timeout := cmp.Or(time.Duration(q.timeoutMS)*time.Millisecond, c.pullTimeout())
	from := l.acceptedAt
	if thawed := l.incarnation.thawed.Load(); thawed != nil && thawed.After(from) {
		from = *thawed
	}
	if took := l.endedAt.Sub(from); took > timeout+cancelGrace+launch.FenceTime {
		c.classifier.failed(failure{
			span: span{from, l.endedAt}, late: true,
			what: fmt.Sprintf("%s ended after %s, with a timeout of %s", what, took.Round(time.Millisecond), timeout),
		})
	}
}

// verify checks that a pull wrote its tokens, and no other slot of its blocks.
func (l *part) verify() error {
	arena, whole := l.incarnation.Arena(), l.layout.Whole(l.tokens.Blocks)
	if err := l.layout.Verify(arena, l.tokens); err != nil {
		return err
	}
	before, after := whole, whole
	before.SkipTokens, before.Tokens = whole.Tokens-l.layout.Whole(l.blocks).Tokens, l.tokens.SkipTokens
	after.SkipTokens = l.tokens.Tokens
	if err := l.layout.VerifyPoison(arena, before); err != nil {
		return err
	}
	return l.layout.VerifyPoison(arena, after)
}

// release poisons the blocks and frees them.
func (l *part) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.returned = true
	l.layout.Poison(l.incarnation.Arena(), l.layout.Whole(l.blocks))
	l.incarnation.blocks.give(l.blocks)
}

// abandon gives up blocks that may yet be written.
func (l *part) abandon() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.returned = true
	l.incarnation.blocks.give(nil)
}

// withdraw ends parts that were never submitted.
func withdraw(parts []*part) {
	for _, l := range parts {
		l.release()
		close(l.ended)
	}
}
