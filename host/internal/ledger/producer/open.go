package producer

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// An open offer grows while it is being read. Each time it does, its consumers are sent the new blocks,
// and read the added tokens in a further round: see consumer/round.go.

// Extend gives an open offer all its extents again, with more tokens. Unless it is to stay open, that
// completes it. The key may be empty.
func (s *Side) Extend(by core.Caller, id, key string, extents []core.Extent, options Options) error {
	a, err := s.book.Account(by)
	if err != nil {
		return err
	}
	grown, err := s.book.GrownTables(extents)
	if err := cmp.Or(err, checkLendsSome(extents, options.Open)); err != nil {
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
	known := o.Tables
	for i := range grown {
		t := &grown[i]
		t.Blocks, t.Omitted = append(known[i].Blocks, added[i].Reserved...), 0
		t.Reserved = t.Blocks
	}
	o.Tables, o.open, o.note = grown, options.Open, cmp.Or(options.Note, o.note)
	o.noteLent(added)
	o.version++
	o.renew()
	for c, sh := range o.readers() {
		o.grant(c, sh.owner.claim, known)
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
		t, inGroup := grown[i], func(format string, args ...any) error {
			return o.side.book.InGroup(i, fmt.Errorf("%w: %s", core.ErrInvalid, fmt.Sprintf(format, args...)))
		}
		repeated := len(old.Blocks) - t.Omitted
		switch {
		case !old.Empty() && (t.Skip != old.Skip || t.End < old.End):
			return nil, inGroup("tokens %d to %d are offered already, and an offer can only grow at its end", old.Skip, old.End)
		case repeated < 0:
			return nil, inGroup("first_block leaves out %d blocks that have not been offered yet", -repeated)
		case !slices.Equal(t.Blocks[:repeated], old.Blocks[t.Omitted:]):
			return nil, inGroup("the blocks of the tokens that are offered already must stay the same")
		}
		added[i].Reserved = t.Blocks[repeated:]
		for _, block := range added[i].Reserved {
			if o.lent[groupBlock{uint32(i), block}] {
				return nil, inGroup("block %d is listed twice", block)
			}
		}
	}
	return added, nil
}

type groupBlock struct{ group, block uint32 }

// noteLent adds the tables' blocks to o.lent, for as long as the offer is open.
func (o *offer) noteLent(tables core.Tables) {
	if !o.open {
		o.lent = nil
		return
	}
	if o.lent == nil {
		o.lent = map[groupBlock]bool{}
	}
	for i, t := range tables {
		for _, block := range t.Reserved {
			o.lent[groupBlock{uint32(i), block}] = true
		}
	}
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
