package producer

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// An offer is a lease on some blocks.
type offer struct {
	*core.Request
	side    *Side
	key     string
	lease   uint64              // tells it from other offers that have had the same key
	keeper  *offer              // while that one is live, this one's lease does not run out
	note    string              // our engine's
	heard   string              // the last note that a claim has brought
	open    bool                // it may still grow: see open.go
	version uint64              // how often it has grown
	lent    map[groupBlock]bool // its blocks while it is open, so that an extension need not list them to be checked

	// The consumer's TP and PP sizes, and so the shares, are known from the first claim or abandon on.
	consumerRanks, consumerStages int
	shares                        []share

	served   int          // bytes that have been confirmed
	outcome  core.Failure // of the first share that was not confirmed
	forgetAt time.Duration
}

// maxEnded bounds the ended offers that are remembered. Forgetting one early is safe: a repeated
// confirm is then refused.
const maxEnded = 2 * core.MaxLive

// A leaseTable finds offers by key. An ended offer stays for a lease time, so that a repeated
// confirm gets the same answer.
type leaseTable struct {
	byKey map[string]*offer
	ended []*offer // oldest first
	sweep core.Timer
}

// Options are those of an offer. host.Offer documents them.
type Options struct {
	Open   bool
	PartOf string
	Note   string
}

// Offer pins blocks under a new lease.
func (s *Side) Offer(by core.Caller, id, key string, extents []core.Extent, options Options) error {
	a, err := s.book.Account(by)
	if err != nil {
		return err
	}
	tables, err := s.book.NewTables(extents)
	if err := cmp.Or(err, checkLendsSome(extents, options.Open)); err != nil {
		return err
	}
	if err := s.book.Admit(a, id, options.PartOf, tables); err != nil {
		return err
	}
	if o := s.leases.byKey[key]; o.live() {
		return fmt.Errorf("%w: the offer %q has that key", core.ErrConflict, o.ID)
	}
	if err := s.book.CheckFree(tables, core.Offer); err != nil {
		return err
	}

	o := &offer{side: s, key: key, lease: s.clock.NewID(), open: options.Open, note: options.Note}
	if r := a.Request(options.PartOf); r != nil {
		o.keeper, _ = r.Role.(*offer)
	}
	o.Request = a.NewRequest(id, o)
	o.Deadline.Fire = o.onLeaseTime
	s.book.Begin(o.Request, core.Offer, tables)
	o.noteLent(tables)
	o.renew()
	s.leases.byKey[key] = o
	s.early.replay(key)
	return nil
}

// checkLendsSome refuses an offer whose extents have no token. One that names no group at all is meant so.
func checkLendsSome(extents []core.Extent, open bool) error {
	if !open && len(extents) > 0 && !slices.ContainsFunc(extents, func(e core.Extent) bool { return e.End > 0 }) {
		return fmt.Errorf("%w: tokens is 0, and an offer needs at least 1 unless it is open", core.ErrInvalid)
	}
	return nil
}

// live reports whether the offer has not ended. It may be called on nil.
func (o *offer) live() bool { return o != nil && o.Request != nil }

func (o *offer) renew() { o.side.clock.Set(&o.Deadline, o.side.cfg.Lease) }

func (o *offer) onLeaseTime() {
	if o.keeper.live() {
		o.renew()
	} else {
		o.end(core.Failf(core.LeaseExpired, "no consumer claimed or renewed the lease for %s", o.side.cfg.Lease))
	}
}

func (o *offer) Abort(f core.Failure) { o.end(f) }

func (o *offer) end(f core.Failure) {
	s := o.side
	if o.open {
		o.announceEnd()
	}
	for i := range o.shares {
		if sh := &o.shares[i]; sh.checksumJob != 0 {
			s.sums.Drop(sh.checksumJob) // the engine may now change the blocks that it is summing
			s.answerConfirm(sh.link, sh.owner.claim, peerpb.Confirmed_VERDICT_MISSING)
		}
	}
	s.book.End(o.Request, core.Event{Op: "offer", Code: f.Code, Cause: f.Cause, Served: o.served, Note: o.heard})
	o.Request, o.outcome, o.lent, o.keeper, o.note, o.heard = nil, core.Failure{}, nil, nil, "", ""

	o.forgetAt = s.clock.Now() + s.cfg.Lease
	s.leases.ended = append(s.leases.ended, o)
	s.sweepLeases()
}

// endIfSettled ends an offer once all of its shares are settled. If they were all confirmed while it is
// still open, it waits to be completed.
func (o *offer) endIfSettled() {
	unsettled := func(sh share) bool { return !sh.settled }
	if o.shares != nil && !slices.ContainsFunc(o.shares, unsettled) && (!o.open || o.outcome.Code != "") {
		o.end(o.outcome)
	}
}

// sweepLeases forgets the offers that ended a lease time ago.
func (s *Side) sweepLeases() {
	leases, now := &s.leases, s.clock.Now()
	for len(leases.ended) > 0 && (leases.ended[0].forgetAt <= now || len(leases.ended) > maxEnded) {
		if o := leases.ended[0]; leases.byKey[o.key] == o {
			delete(leases.byKey, o.key)
		}
		leases.ended[0], leases.ended = nil, leases.ended[1:]
	}
	if len(leases.ended) > 0 && !leases.sweep.IsSet() {
		s.clock.Set(&leases.sweep, max(leases.ended[0].forgetAt-now, s.cfg.Lease/8)) // in batches
	}
}

func (o *offer) Describe() core.Description {
	d := core.Description{Op: "offer", Phase: "offered", Bytes: o.served}
	for _, sh := range o.shares {
		if sh.ownerName != "" && !slices.Contains(d.Peers, sh.ownerName) {
			d.Phase, d.Peers = "claimed", append(d.Peers, sh.ownerName)
		}
	}
	if o.open {
		d.Phase = "open"
	}
	return d
}

// ClaimedOffers implements plugins.Producer.
func (s *Side) ClaimedOffers() plugins.Offers {
	set := &offerSet{side: s}
	for _, o := range s.leases.byKey {
		if o.live() && o.shares != nil {
			set.offers = append(set.offers, o)
		}
	}
	return set
}

type offerSet struct {
	side   *Side
	offers []*offer
}

func (set *offerSet) AnyLive() bool {
	set.offers = slices.DeleteFunc(set.offers, func(o *offer) bool { return !o.live() })
	return len(set.offers) > 0
}

func (set *offerSet) AnyBeingRead() bool {
	for _, c := range set.side.consumers {
		for _, m := range c.reports.readings {
			if slices.ContainsFunc(set.offers, func(o *offer) bool { return o.live() && o.lease == m.GetLease() }) {
				return true
			}
		}
	}
	return false
}
