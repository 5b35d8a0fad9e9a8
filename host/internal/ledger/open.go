package ledger

import (
	"fmt"
	"iter"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// An open offer grows while it is being read. This is the producer's side of that. A consumer reads
// it in rounds: see resolve.go.

// Extend gives an open offer all its extents again, with more tokens. Unless open is set, that
// completes it. The key may be empty.
func (l *Ledger) Extend(by Caller, id, key string, extents []Extent, open bool) error {
	a, err := l.account(by)
	if err != nil {
		return err
	}
	grown, err := l.offeredTables(extents, open)
	if err != nil {
		return err
	}
	r := a.ids[id]
	switch {
	case r != nil && r.ended:
		return fmt.Errorf("%w: the request %q has ended, and its event says why", ErrConflict, id)
	case r == nil || r.offer == nil || !r.offer.open:
		return fmt.Errorf("%w: there is no open offer %q", ErrConflict, id)
	case key != "" && key != r.offer.key:
		return fmt.Errorf("%w: the offer has another key", ErrInvalid)
	}
	added, err := l.addedBlocks(r.tables, grown)
	if err != nil {
		return err
	}
	if err := l.admitBlocks(a, added.size()); err != nil {
		return err
	}
	if err := l.checkFree(added, forReading); err != nil {
		return err
	}

	o := r.offer
	l.reserve(r, added)
	o.tables, o.open = grown, open
	o.version++
	l.setTimer(&o.deadline, l.cfg.Lease)
	for c, s := range l.readersOf(o) {
		l.grant(o, c, s.owner.claim)
	}
	l.endIfSettled(o)
	return nil
}

// addedBlocks returns tables of the blocks that grown has beyond was, or an error if it changes any of was.
func (l *Ledger) addedBlocks(was, grown tables) (tables, error) {
	added := make(tables, len(was))
	for i, old := range was {
		t := grown[i]
		switch {
		case old.Empty():
		case t.Skip != old.Skip || t.End < old.End:
			return nil, l.inGroup(i, fmt.Errorf("%w: tokens %d to %d are offered already, and an offer can only grow at its end", ErrInvalid, old.Skip, old.End))
		case !slices.Equal(t.Blocks[:len(old.Blocks)], old.Blocks):
			return nil, l.inGroup(i, fmt.Errorf("%w: the blocks of the tokens that are offered already must stay the same", ErrInvalid))
		}
		added[i].reserved = t.Blocks[len(old.Blocks):]
	}
	return added, nil
}

// readersOf yields the shares of o that are claimed and not settled, with their links. A consumer
// whose link is gone claims again on its next.
func (l *Ledger) readersOf(o *offer) iter.Seq2[*consumer, *share] {
	return func(yield func(*consumer, *share) bool) {
		for i := range o.shares {
			s := &o.shares[i]
			if c := l.consumers[s.consumer]; c != nil && s.owner != (claimant{}) && !s.settled && !yield(c, s) {
				return
			}
		}
	}
}

// announceEnd fails the pulls of an open offer that has ended, which would wait for their next renewal.
func (l *Ledger) announceEnd(o *offer) {
	for c, s := range l.readersOf(o) {
		l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Renewed{Renewed: &peerpb.Renewed{Gone: []uint64{s.owner.claim}}}})
	}
}
