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
	engine      *attachment
	tables      []table // one for each group that it names

	acceptedAt time.Time // when its call returned

	ended   chan struct{} // closed when its blocks have been poisoned and given back
	event   api.Event     // zero if it has had none
	endedAt time.Time

	mu       sync.Mutex
	returned bool // the blocks are no longer ours to look at
}

// A table is a part's tokens in one group.
type table struct {
	*pool
	tokens pattern.Request
	blocks []int // its block table, less the entries that are -1
}

// newPart takes blocks for a prompt, in those of the groups that the host has. It returns nil if the
// host is down.
func newPart(on *incarnation, prompt pattern.Request, groups []string) *part {
	l := &part{incarnation: on, engine: on.engine.Load(), ended: make(chan struct{})}
	for _, p := range on.pools {
		if !slices.Contains(groups, p.layout.Group()) {
			continue
		}
		t := table{pool: p, tokens: inGroup(p.layout.Group(), prompt)}
		skipped := t.tokens.SkipTokens / p.layout.BlockSize()
		if t.blocks = p.take(p.layout.BlocksFor(t.tokens.Tokens) - skipped); t.blocks == nil {
			l.release()
			return nil
		}
		t.tokens.Blocks = append(slices.Repeat([]int{-1}, skipped), t.blocks...)
		l.tables = append(l.tables, t)
	}
	return l
}

func (l *part) name() string { return l.incarnation.node.name() }

// share returns the first so many parts of the table's tokens.
func (t table) share(parts, of int) pattern.Request {
	r := t.tokens
	r.Tokens = r.SkipTokens + (r.Tokens-r.SkipTokens)*parts/of
	return r
}

// fill writes a share of an offer's tokens, while it still has its blocks.
func (l *part) fill(parts, of int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.tables {
		if !l.returned {
			t.layout.Fill(t.arena, t.share(parts, of))
		}
	}
}

// offerAt returns the offer as it is after so many of the request's steps. Later tokens are not there yet.
func (l *part) offerAt(q *request, step int) api.Offer {
	if q.steps > 0 && step == 0 {
		for _, t := range l.tables {
			t.layout.Poison(t.arena, t.tokens)
		}
	}
	if q.steps > 0 {
		l.fill(step+1, q.steps+1)
	}
	plain, groups := l.extents(step+1, q.steps+1)
	return api.Offer{
		ID: q.id, Blocks: plain.Blocks, SkipTokens: plain.SkipTokens, Tokens: *cmp.Or(plain.Tokens, new(0)), Groups: groups, Open: step < q.steps,
	}
}

// extents returns what its call says of a share of its tokens: plain for a plain cache, and otherwise groups.
func (l *part) extents(parts, of int) (plain api.Extent, groups map[string]api.Extent) {
	groups = map[string]api.Extent{}
	for _, t := range l.tables {
		groups[t.layout.Group()] = api.Extent{Blocks: t.tokens.Blocks, SkipTokens: t.tokens.SkipTokens, Tokens: new(t.share(parts, of).Tokens)}
	}
	if l.incarnation.node.hybrid() {
		return plain, groups
	}
	return groups[full], nil
}

// progress estimates how much of a victim's pull has landed. Its first group is nearly all of it.
func (l *part) progress() float64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.returned {
		return 1
	}
	t := l.tables[0]
	return t.layout.Progress(t.arena, t.tokens)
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
		var wrong error
		want := 0
		for _, t := range l.tables {
			wrong, want = cmp.Or(wrong, t.verify()), want+t.layout.Bytes(t.tokens)
		}
		if wrong != nil {
			c.tally.broken(wrongBytes, "%s ended ok, but %v", what, wrong)
		}
		if e.Bytes == nil || *e.Bytes != want {
			c.tally.broken(wrongEvent, "%s does not say that it wrote %d bytes", what, want)
		}
	case e.OK():
	case e.Code == "" || e.Cause == "":
		c.tally.broken(wrongEvent, "%s failed with no code or no cause: %+v", what, e)
	case pull && !l.eventListsItsBlocks():
		c.tally.broken(wrongEvent, "%s failed, and its invalid_blocks or invalid_groups are not its blocks", what)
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

func (l *part) eventListsItsBlocks() bool {
	listed, stray := l.event.InvalidGroups, l.event.InvalidBlocks != nil
	if !l.incarnation.node.hybrid() {
		listed, stray = map[string][]int{full: l.event.InvalidBlocks}, listed != nil
	}
	return !stray && len(listed) == len(l.tables) && !slices.ContainsFunc(l.tables, func(t table) bool {
		return !slices.Equal(slices.Sorted(slices.Values(listed[t.layout.Group()])), slices.Sorted(slices.Values(t.blocks)))
	})
}

// verify checks that a pull wrote its tokens, and no other part of its blocks.
func (t table) verify() error {
	whole := t.layout.Whole(t.tokens.Blocks)
	before, after := whole, whole
	before.SkipTokens, before.Tokens = whole.Tokens-t.layout.Whole(t.blocks).Tokens, t.tokens.SkipTokens
	after.SkipTokens = t.tokens.Tokens
	return cmp.Or(t.layout.Verify(t.arena, t.tokens), t.layout.VerifyPoison(t.arena, before), t.layout.VerifyPoison(t.arena, after))
}

// release poisons the blocks and frees them.
func (l *part) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.returned = true
	for _, t := range l.tables {
		t.layout.Poison(t.arena, t.layout.Whole(t.blocks))
		t.give(t.blocks)
	}
}

// abandon gives up blocks that may yet be written.
func (l *part) abandon() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.returned = true
	for _, t := range l.tables {
		t.give(nil)
	}
}

// withdraw ends parts that were never submitted.
func withdraw(parts []*part) {
	for _, l := range parts {
		l.release()
		close(l.ended)
	}
}
