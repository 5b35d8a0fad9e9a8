package ledger

import (
	"fmt"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

// resolve checks the answers to a pull's claims, while none of its sources is being read. Unless the
// pull is still a hold, it then plans the next round, and reports whether there is one to run. Once no
// offer is open that is the last, which fixes the pull's tables. The error says what is incompatible.
func (l *Ledger) resolve(p *pull) (due bool, err error) {
	ranks := make([]*layout.Geometry, len(p.sources))
	for i, s := range p.sources {
		ranks[i] = s.producer.cache
	}
	stages, err := layout.WholeProducer(ranks)
	if err != nil || !p.pullCalled {
		return false, err
	}

	spans := make([]layout.Span, len(p.tables))
	for i := range p.tables {
		if spans[i] = p.tables[i].Span; p.tables[i].wanted() {
			if err := l.cfg.Cache.Groups[i].CoveredBy(stages); err != nil {
				return false, err
			}
		}
	}
	last := !slices.ContainsFunc(p.sources, func(s *source) bool { return s.open })
	if !last {
		offeredSoFar(p, spans)
	} else if err := l.matchOffers(p, spans); err != nil {
		return false, err
	}
	for i, span := range spans {
		if first, end := l.cfg.Cache.Groups[i].Entries(span); end-first > len(p.tables[i].Blocks) {
			return false, l.inGroup(i, fmt.Errorf("the offered tokens %d to %d need %d blocks, and the pull gives %d for them",
				span.Skip, span.End, end-first, len(p.tables[i].Blocks)))
		}
	}

	l.planRound(p, spans)
	if p.resolved = last; last {
		for i, span := range spans {
			t := &p.tables[i]
			first, end := l.cfg.Cache.Groups[i].Entries(span)
			t.Table, t.open = layout.Table{Span: span, Blocks: t.Blocks[:end-first]}, false
		}
	}
	return last || p.blocks > 0, nil
}

// offeredSoFar ends each of the pull's spans where the first of its sources' offers does.
func offeredSoFar(p *pull, spans []layout.Span) {
	ended := make([]bool, len(spans))
	for _, s := range p.sources {
		for _, o := range s.producer.overlaps {
			i, offered := o.Dst.Index, s.offered[o.Src.Index]
			span, end := &spans[i], max(offered.End, spans[i].Skip)
			if offered.Empty() || offered.Skip > span.Skip {
				end = span.Skip
			}
			if p.tables[i].open && !ended[i] || end < span.End {
				span.End, ended[i] = end, true
			}
		}
	}
}

// planRound gives each source its part of the tokens in spans that earlier rounds have not read.
func (l *Ledger) planRound(p *pull, spans []layout.Span) {
	round := make([]layout.Table, len(spans))
	p.blocks = 0
	for i, span := range spans {
		g, t := l.cfg.Cache.Groups[i], &p.tables[i]
		if rest := (layout.Span{Skip: max(span.Skip, t.planned), End: span.End}); rest.Skip < rest.End {
			base, _ := g.Entries(span)
			first, end := g.Entries(rest)
			round[i], t.planned = layout.Table{Span: rest, Blocks: t.Blocks[first-base : end-base]}, rest.End
			p.blocks += end - first
		}
	}
	for _, s := range p.sources {
		if s.phase == copied {
			s.phase = granted
		}
		s.from, s.to, s.earlier, s.bytes = nil, nil, s.earlier+s.bytes, 0
		for _, o := range s.producer.overlaps {
			if t := round[o.Dst.Index]; !t.Empty() {
				s.from, s.to = append(s.from, o.Source(s.offered[o.Src.Index].Table, t.Span)), append(s.to, o.Destination(t))
				s.bytes += o.Destination(t).Bytes()
			}
		}
	}
}

// wanted reports whether a pull may need tokens of this group.
func (t *table) wanted() bool { return t.open || !t.Empty() }

// matchOffers checks that every source offers the tokens in spans. It first gives the span of each
// open table the offer's end.
func (l *Ledger) matchOffers(p *pull, spans []layout.Span) error {
	ended := make([]bool, len(spans))
	for _, s := range p.sources {
		for _, o := range s.producer.overlaps {
			i, offered := o.Dst.Index, &s.offered[o.Src.Index]
			t, span := &p.tables[i], &spans[i]
			if t.open && !ended[i] {
				span.End, ended[i] = offered.End, true
			}
			switch {
			case !t.wanted():
			case !offered.named:
				return fmt.Errorf("the pull asks for the group %s, which %s does not offer", o.Dst.Name, s.peer)
			case t.open && offered.End != span.End:
				return l.inGroup(i, fmt.Errorf("the producer's ranks offer different numbers of tokens, %d and %d", span.End, offered.End))
			case !offered.Covers(*span):
				return l.inGroup(i, fmt.Errorf("the pull asks for tokens %d to %d, but %s offers %d to %d", span.Skip, span.End, s.peer, offered.Skip, offered.End))
			}
		}
	}
	return nil
}
