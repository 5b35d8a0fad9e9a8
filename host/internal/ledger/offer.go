package ledger

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// An offer is a lease on some blocks. The producer never learns when they are being read. It only
// answers, afterwards, whether the lease held, so it is free to end the lease at any moment.
type offer struct {
	*request // nil once it has ended
	key      string
	lease    uint64
	open     bool   // it may still grow: see open.go
	version  uint64 // how often it has

	// The consumer's TP and PP sizes are known from the first claim or abandon on.
	consumerRanks, consumerStages int

	shares   []share
	served   int     // bytes that have been confirmed
	outcome  failure // of the first share that was not confirmed
	forgetAt time.Duration
}

// A share is one consumer rank's part in a lease.
type share struct {
	rank, stage int
	owner       claimant
	ownerName   string
	checksumJob uint64 // the checksum under way for its confirm
	consumer    uint64 // the newest link on which its owner has claimed or confirmed
	settled     bool
	verdict     peerpb.Confirmed_Verdict
}

// A claimant identifies one source of one pull, and stays the same if the consumer reconnects.
type claimant struct {
	incarnation string
	claim       uint64
}

// maxEnded bounds the ended offers that are remembered. Forgetting one early is safe: a repeated
// confirm is then refused.
const maxEnded = 2 * MaxLive

// A leaseTable finds offers by key. An ended offer stays for a lease time, so that a repeated
// confirm gets the same answer.
type leaseTable struct {
	byKey map[string]*offer
	ended []*offer // oldest first
	sweep timer

	early   map[string][]*earlyMessage // by key
	waiting int                        // the number of messages in early
}

// Offer pins blocks under a new lease.
func (l *Ledger) Offer(by Caller, id, key string, extents []Extent, open bool) error {
	a, err := l.account(by)
	if err != nil {
		return err
	}
	tables, err := l.offeredTables(extents, open)
	if err != nil {
		return err
	}
	if err := l.admit(a, id, tables.size()); err != nil {
		return err
	}
	if o := l.leases.byKey[key]; o != nil && o.request != nil {
		return fmt.Errorf("%w: the offer %q has that key", ErrConflict, o.id)
	}
	if err := l.checkFree(tables, forReading); err != nil {
		return err
	}

	o := &offer{key: key, lease: l.newID(), open: open}
	o.request = &request{id: id, account: a, offer: o}
	o.deadline.fire = func() {
		l.endOffer(o, failf(LeaseExpired, "no consumer claimed or renewed the lease for %s", l.cfg.Lease))
	}
	l.begin(o.request, &l.live.Offers, tables)
	l.setTimer(&o.deadline, l.cfg.Lease)
	l.leases.byKey[key] = o
	l.replayEarly(key)
	return nil
}

func (l *Ledger) offeredTables(extents []Extent, open bool) (tables, error) {
	all, err := l.newTables(extents, forReading)
	if err == nil && !open && !all.hasTokens() {
		return nil, fmt.Errorf("%w: tokens is 0, and an offer needs at least 1 unless it is open", ErrInvalid)
	}
	return all, err
}

func (l *Ledger) endOffer(o *offer, f failure) {
	if o.open {
		l.announceEnd(o)
	}
	for i := range o.shares {
		if s := &o.shares[i]; s.checksumJob != 0 {
			l.dropChecksum(s.checksumJob) // the engine may change the blocks under it
			l.answerConfirm(s.consumer, s.owner.claim, peerpb.Confirmed_VERDICT_MISSING)
		}
	}
	l.end(o.request, Event{Op: "offer", Code: f.code, Cause: f.cause, Served: o.served})
	o.request, o.outcome = nil, failure{}

	o.forgetAt = l.now + l.cfg.Lease
	l.leases.ended = append(l.leases.ended, o)
	l.sweepLeases()
}

func (l *Ledger) sweepLeases() {
	leases := &l.leases
	for len(leases.ended) > 0 && (leases.ended[0].forgetAt <= l.now || len(leases.ended) > maxEnded) {
		if o := leases.ended[0]; leases.byKey[o.key] == o {
			delete(leases.byKey, o.key)
		}
		leases.ended[0], leases.ended = nil, leases.ended[1:]
	}
	if len(leases.ended) > 0 && leases.sweep.slot == 0 {
		l.setTimer(&leases.sweep, max(leases.ended[0].forgetAt-l.now, l.cfg.Lease/8)) // in batches
	}
}

// takeShare returns c's share of a live offer, if it is unclaimed or already belongs to this claim.
func (l *Ledger) takeShare(o *offer, c *consumer, claim uint64) *share {
	if o.request == nil {
		return nil
	}
	if o.consumerRanks == 0 {
		o.consumerRanks, o.consumerStages = c.rank.Size, c.stage.Size
		for stage := range c.stage.Size {
			for _, rank := range c.settlers {
				o.shares = append(o.shares, share{rank: rank, stage: stage})
			}
		}
	}
	if s := o.share(c); s != nil && s.owner == (claimant{}) {
		s.owner, s.ownerName = claimant{c.incarnation, claim}, c.name
	}
	if s := o.owned(c, claim); s != nil && !s.settled {
		return s
	}
	return nil
}

func (o *offer) share(c *consumer) *share {
	if o == nil || o.consumerRanks != c.rank.Size || o.consumerStages != c.stage.Size {
		return nil
	}
	for i := range o.shares {
		if o.shares[i].rank == c.rank.Index && o.shares[i].stage == c.stage.Index {
			return &o.shares[i]
		}
	}
	return nil
}

// owned returns the share that a claim has taken. The offer may be nil.
func (o *offer) owned(c *consumer, claim uint64) *share {
	if s := o.share(c); s != nil && s.owner == (claimant{c.incarnation, claim}) {
		return s
	}
	return nil
}

// settle closes a share, and ends the offer if it was the last.
func (l *Ledger) settle(o *offer, s *share, verdict peerpb.Confirmed_Verdict, f failure) {
	l.dropChecksum(s.checksumJob)
	s.checksumJob, s.settled, s.verdict = 0, true, verdict
	if o.outcome.code == "" {
		o.outcome = f
	}
	l.endIfSettled(o)
}

// endIfSettled ends an offer that nobody will read any more. An open one ends early only by failing.
func (l *Ledger) endIfSettled(o *offer) {
	unsettled := func(s share) bool { return !s.settled }
	if o.shares != nil && !slices.ContainsFunc(o.shares, unsettled) && (!o.open || o.outcome.code != "") {
		l.endOffer(o, o.outcome)
	}
}

// onClaim answers a Claim. Any wait for its offer is over (see whenOffered).
func (l *Ledger) onClaim(c *consumer, m *peerpb.Claim) {
	answer := &peerpb.Claimed{Claim: m.GetRef().GetClaim()}
	if c.compatible && len(c.overlaps) == 0 {
		answer.Verdict = peerpb.Claimed_VERDICT_UNNEEDED // with or without a lease to release
	}
	if o := l.leases.byKey[m.GetRef().GetKey()]; l.staleTicket(m) {
		answer.Verdict = peerpb.Claimed_VERDICT_RESTARTED
	} else if o != nil && c.settles && c.compatible && (m.Lease == 0 || m.Lease == o.lease) {
		switch s := l.takeShare(o, c, answer.Claim); {
		case s == nil:
		case len(c.overlaps) == 0:
			l.settle(o, s, peerpb.Confirmed_VERDICT_HELD, failure{})
		default:
			l.setTimer(&o.deadline, l.cfg.Lease)
			s.consumer = max(s.consumer, c.id)
			l.grant(o, c, answer.Claim)
			return
		}
	}
	l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Claimed{Claimed: answer}})
}

// grant sends c the offer as it stands.
func (l *Ledger) grant(o *offer, c *consumer, claim uint64) {
	m := &peerpb.Claimed{
		Claim: claim, Verdict: peerpb.Claimed_VERDICT_GRANTED, Lease: o.lease,
		Tables: tablesProto(o.tablesFor(c)), Open: o.open, Version: o.version,
	}
	l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Claimed{Claimed: m}})
}

// tablesFor returns the tables of the offered groups that c reads.
func (o *offer) tablesFor(c *consumer) (all []groupTable) {
	for _, overlap := range c.overlaps {
		if t := &o.tables[overlap.Src.Index]; t.named {
			all = append(all, groupTable{overlap.Src, t.Table})
		}
	}
	return all
}

// bytesRead returns what c says that it has read, but no more than it could have.
func (o *offer) bytesRead(c *consumer, m *peerpb.Confirm) (most int) {
	for _, overlap := range c.overlaps {
		t := o.tables[overlap.Src.Index].Table
		most += overlap.Source(t, t.Span).Bytes()
	}
	return int(min(m.Bytes, uint64(most)))
}

// summed returns what a consumer's checksum is of, or false if not all of that was offered to it.
func (o *offer) summed(c *consumer, listed []groupTable) (of []layout.Selection, ok bool) {
	for _, overlap := range c.overlaps {
		if len(listed) > 0 && listed[0].group == overlap.Src {
			t := &o.tables[overlap.Src.Index]
			if !t.Covers(listed[0].Span) {
				return nil, false
			}
			of, listed = append(of, overlap.Source(t.Table, listed[0].Span)), listed[1:]
		}
	}
	return of, len(listed) == 0
}

// staleTicket reports whether a claim's ticket is from an earlier incarnation.
func (l *Ledger) staleTicket(m *peerpb.Claim) bool {
	return m.GetIncarnation() != "" && m.GetIncarnation() != l.cfg.Incarnation
}

func (l *Ledger) onAbandon(c *consumer, m *peerpb.Abandon) {
	ref, lease := m.GetClaim().GetRef(), m.GetClaim().GetLease()
	o := l.leases.byKey[ref.GetKey()]
	if o == nil || !c.settles || l.staleTicket(m.GetClaim()) || lease != 0 && lease != o.lease {
		return
	}
	if s := l.takeShare(o, c, ref.GetClaim()); s != nil {
		l.settle(o, s, peerpb.Confirmed_VERDICT_MISSING, failf(Abandoned, "%s gave up: %s", c.name, safelog.Text(m.Code)))
	}
}

func (l *Ledger) onRenew(c *consumer, m *peerpb.Renew) {
	answer := &peerpb.Renewed{}
	for _, ref := range m.Refs {
		o := l.leases.byKey[ref.GetKey()]
		if s := o.owned(c, ref.GetClaim()); s != nil && !s.settled && o.request != nil {
			l.setTimer(&o.deadline, l.cfg.Lease)
		} else {
			answer.Gone = append(answer.Gone, ref.GetClaim())
		}
	}
	if m.Seen != l.announced.Version {
		answer.Transports = l.announced
	}
	l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Renewed{Renewed: answer}})
}

func (l *Ledger) onConfirm(c *consumer, m *peerpb.Confirm) {
	claim, sum := m.GetRef().GetClaim(), m.GetChecksum()
	o := l.leases.byKey[m.GetRef().GetKey()]
	s := o.owned(c, claim)
	if m.Bytes > 0 {
		l.transportWorks(m.Transport)
	}
	switch {
	case s != nil && o.lease == m.Lease && s.settled:
		l.answerConfirm(c.id, claim, s.verdict)
	case s == nil || o.lease != m.Lease || o.request == nil || o.open:
		l.io.LateCompletion()
		l.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_MISSING)
	case sum == nil:
		o.served += o.bytesRead(c, m)
		l.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_HELD)
		l.settle(o, s, peerpb.Confirmed_VERDICT_HELD, failure{})
	case s.checksumJob != 0:
		s.consumer = max(s.consumer, c.id) // a link that is being replaced may deliver last
	default:
		of, ok := o.summed(c, parseTables(l.cfg.Cache, sum.Tables))
		if !ok {
			l.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_MISSING)
			return
		}
		s.consumer = max(s.consumer, c.id)
		s.checksumJob = l.checksum(of, func(crc uint32) {
			o.served += o.bytesRead(c, m)
			verdict, f := peerpb.Confirmed_VERDICT_HELD, failure{}
			if crc != sum.Crc32C {
				verdict, f = peerpb.Confirmed_VERDICT_CORRUPT, failf(Corrupt, "%s read bytes with the checksum %08x, and ours is %08x", c.name, sum.Crc32C, crc)
			}
			l.answerConfirm(s.consumer, claim, verdict)
			l.settle(o, s, verdict, f)
		})
	}
}

func (l *Ledger) answerConfirm(consumer, claim uint64, verdict peerpb.Confirmed_Verdict) {
	l.io.Reply(consumer, &peerpb.Reply{Kind: &peerpb.Reply_Confirmed{Confirmed: &peerpb.Confirmed{Claim: claim, Verdict: verdict}}})
}
