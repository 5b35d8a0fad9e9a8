package consumer

import (
	"fmt"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// A pull reads in rounds. Each round copies the tokens that all of its sources offer and that no earlier
// round has copied. Unless an offer is open, there is only one.

// planNextRound is called when every claim has been answered and no round is running. It checks that the
// offers fit the pull, and its error says what is incompatible. Unless the pull is still a hold, it then
// plans a round, and reports whether there is one to run.
func (p *pull) planNextRound() (due bool, err error) {
	ranks := make([]*layout.Geometry, len(p.sources))
	for i, s := range p.sources {
		ranks[i] = s.producer.cache
	}
	stages, err := layout.WholeProducer(ranks)
	if err != nil {
		return false, err
	}
	last := !slices.ContainsFunc(p.sources, func(s *source) bool { return s.open })
	if last {
		p.onOffersComplete()
	}
	if p.holding {
		return false, nil
	}

	spans := make([]layout.Span, len(p.Tables))
	for i := range p.Tables {
		if spans[i] = p.Tables[i].Span; wanted(&p.Tables[i]) {
			if err := p.side.cfg.Cache.Groups[i].CoveredBy(stages); err != nil {
				return false, err
			}
		}
	}
	skipped, err := p.checkTurns(last)
	if err != nil {
		return false, err
	}
	if !last {
		p.offeredSoFar(spans)
		for _, i := range skipped {
			spans[i].End = spans[i].Skip
		}
	} else if err := p.matchOffers(spans); err != nil {
		return false, err
	}
	for i, span := range spans {
		if first, end := p.side.cfg.Cache.Groups[i].Entries(span); end-first > len(p.Tables[i].Blocks) {
			return false, p.side.book.InGroup(i, fmt.Errorf("the offered tokens %d to %d need %d blocks, and the pull gives %d for them",
				span.Skip, span.End, end-first, len(p.Tables[i].Blocks)))
		}
	}

	blocks := p.divideRound(spans)
	if p.lastRound = last; last {
		for i, span := range spans {
			t := &p.Tables[i]
			first, end := p.side.cfg.Cache.Groups[i].Entries(span)
			t.Table, t.ToOfferEnd = layout.Table{Span: span, Blocks: t.Blocks[:end-first]}, false
		}
	}
	return last || blocks > 0, nil
}

// offeredSoFar shortens each of the pull's spans to the tokens that all of its sources offer by now.
func (p *pull) offeredSoFar(spans []layout.Span) {
	ended := make([]bool, len(spans))
	for _, s := range p.sources {
		for o := range s.overlaps() {
			i, offered := o.Dst.Index, s.offered[o.Src.Index]
			span, end := &spans[i], max(offered.End, spans[i].Skip)
			if offered.Empty() || offered.Skip > span.Skip {
				end = span.Skip
			}
			if p.Tables[i].ToOfferEnd && !ended[i] || end < span.End {
				span.End, ended[i] = end, true
			}
		}
	}
}

// divideRound gives each source its part of the tokens in spans that earlier rounds have not read.
// It returns how many blocks those lie in.
func (p *pull) divideRound(spans []layout.Span) (blocks int) {
	round := make([]layout.Table, len(spans))
	for i, span := range spans {
		g, t := p.side.cfg.Cache.Groups[i], &p.Tables[i]
		if rest := (layout.Span{Skip: max(span.Skip, t.Planned), End: span.End}); rest.Skip < rest.End {
			base, _ := g.Entries(span)
			first, end := g.Entries(rest)
			round[i], t.Planned = layout.Table{Span: rest, Blocks: t.Blocks[first-base : end-base]}, rest.End
			blocks += end - first
		}
	}
	for _, s := range p.sources {
		if s.in(copied) {
			s.moveTo(admitted)
		}
		s.from, s.to, s.earlierBytes, s.bytes, s.blocks = nil, nil, s.earlierBytes+s.bytes, 0, blocks
		for o := range s.overlaps() {
			if t := round[o.Dst.Index]; !t.Empty() {
				s.from, s.to = append(s.from, o.Source(s.offered[o.Src.Index].Table, t.Span)), append(s.to, o.Destination(t))
				s.bytes += o.Destination(t).Bytes()
			}
		}
	}
	return blocks
}

// wanted reports whether a pull may need tokens of this group.
func wanted(t *core.Table) bool { return t.ToOfferEnd || !t.Empty() }

// matchOffers checks that every source offers the tokens in spans. A span that goes to the offer's end is
// first given that end.
func (p *pull) matchOffers(spans []layout.Span) error {
	ended := make([]bool, len(spans))
	for _, s := range p.sources {
		for o := range s.overlaps() {
			i, offered := o.Dst.Index, &s.offered[o.Src.Index]
			t, span := &p.Tables[i], &spans[i]
			if t.ToOfferEnd && !ended[i] {
				span.End, ended[i] = offered.End, true
			}
			switch {
			case !wanted(t):
			case !offered.Named:
				return fmt.Errorf("the pull asks for the group %s, which %s does not offer", o.Dst.Name, s.peer)
			case t.ToOfferEnd && offered.End != span.End:
				return p.side.book.InGroup(i, fmt.Errorf("the producer's ranks offer different numbers of tokens, %d and %d", span.End, offered.End))
			case !offered.Covers(*span):
				return p.side.book.InGroup(i, fmt.Errorf("the pull asks for tokens %d to %d, but %s offers %d to %d", span.Skip, span.End, s.peer, offered.Skip, offered.End))
			}
		}
	}
	return nil
}
