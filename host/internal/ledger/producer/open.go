package producer

import (
	"fmt"
	"iter"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// An open offer grows while it is being read. Each time it does, its consumers are sent the new tables,
// and read the added tokens in a further round: see consumer/round.go.

// Extend gives an open offer all its extents again, with more tokens. Unless open is set, that
// completes it. The key may be empty.
func (s *Side) Extend(by core.Caller, id, key string, extents []core.Extent, open bool) error {
	a, err := s.book.Account(by)
	if err != nil {
		return err
	}
	grown, err := s.offeredTables(extents, open)
	if err != nil {
		return err
	}
	o, err := openOffer(a, id, key)
	if err != nil {
		return err
	}
	added, err := o.addedBlocks(grown)
	if err != nil {
		return err
	}
	if err := s.book.AdmitBlocks(a, added); err != nil {
		return err
	}
	if err := s.book.CheckFree(added, core.Offer); err != nil {
		return err
	}

	s.book.Reserve(o.Request, added)
	o.Tables, o.open = grown, open
	o.version++
	o.renew()
	for c, sh := range o.readers() {
		o.grant(c, sh.owner.claim)
	}
	o.endIfSettled()
	return nil
}

// openOffer returns the open offer with that id, or an error that says why there is none.
func openOffer(a *core.Account, id, key string) (o *offer, err error) {
	r := a.Request(id)
	if r != nil {
		o, _ = r.Role.(*offer)
	}
	switch {
	case r != nil && r.Ended():
		return nil, fmt.Errorf("%w: the request %q has ended, and its event says why", core.ErrConflict, id)
	case o == nil || !o.open:
		return nil, fmt.Errorf("%w: there is no open offer %q", core.ErrConflict, id)
	case key != "" && key != o.key:
		return nil, fmt.Errorf("%w: the offer has another key", core.ErrInvalid)
	}
	return o, nil
}

// addedBlocks returns tables that reserve only the blocks which grown adds to the offer. It returns an error
// if grown changes anything that is offered already.
func (o *offer) addedBlocks(grown core.Tables) (core.Tables, error) {
	added := make(core.Tables, len(o.Tables))
	for i, old := range o.Tables {
		t := grown[i]
		switch {
		case old.Empty():
		case t.Skip != old.Skip || t.End < old.End:
			return nil, o.side.book.InGroup(i, fmt.Errorf("%w: tokens %d to %d are offered already, and an offer can only grow at its end", core.ErrInvalid, old.Skip, old.End))
		case !slices.Equal(t.Blocks[:len(old.Blocks)], old.Blocks):
			return nil, o.side.book.InGroup(i, fmt.Errorf("%w: the blocks of the tokens that are offered already must stay the same", core.ErrInvalid))
		}
		added[i].Reserved = t.Blocks[len(old.Blocks):]
	}
	return added, nil
}

// readers yields the shares that are claimed and not settled, with their consumers. It leaves out a
// consumer whose link is gone, since that one claims again on its next link.
func (o *offer) readers() iter.Seq2[*consumer, *share] {
	return func(yield func(*consumer, *share) bool) {
		for i := range o.shares {
			sh := &o.shares[i]
			if c := o.side.consumers[sh.link]; c != nil && sh.owner != (claimant{}) && !sh.settled && !yield(c, sh) {
				return
			}
		}
	}
}

// announceEnd tells the readers of an open offer that it has ended. They are waiting for more tokens, and
// would otherwise find out only at their next renewal.
func (o *offer) announceEnd() {
	for c, sh := range o.readers() {
		c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Renewed{Renewed: &peerpb.Renewed{Gone: []uint64{sh.owner.claim}}}})
	}
}
