package ledger

import (
	"fmt"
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
	span     layout.Span
	table    layout.Table

	consumerRanks int // the consumer's TP size, known from the first claim or abandon on
	shares        []share
	outcome       failure // of the first share that was not confirmed
	forgetAt      time.Duration
}

// A share is one consumer rank's part in a lease.
type share struct {
	rank        int
	owner       claimant
	checksumJob uint64 // the checksum under way for its confirm
	consumer    uint64 // the link that gets the answer to that confirm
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
func (l *Ledger) Offer(id, key string, blocks []int, span layout.Span) error {
	if span.End < 1 {
		return fmt.Errorf("%w: tokens is %d, and an offer needs at least 1", ErrInvalid, span.End)
	}
	table, err := l.blocks.table(blocks, span)
	if err != nil {
		return err
	}
	if err := l.admit(id); err != nil {
		return err
	}
	if o := l.leases.byKey[key]; o != nil && o.request != nil {
		return fmt.Errorf("%w: the offer %q has that key", ErrConflict, o.id)
	}
	if err := l.blocks.checkFree(table.Blocks, forReading); err != nil {
		return err
	}

	o := &offer{key: key, lease: l.newID(), span: span, table: table}
	o.request = &request{id: id, reserved: table.Blocks, offer: o}
	o.deadline.fire = func() {
		l.endOffer(o, failf(LeaseExpired, "no consumer claimed or renewed the lease for %s", l.cfg.Lease))
	}
	l.begin(o.request, &l.live.Offers)
	l.blocks.reserve(table.Blocks, forReading)
	l.setTimer(&o.deadline, l.cfg.Lease)
	l.leases.byKey[key] = o
	l.replayEarly(key)
	return nil
}

func (l *Ledger) endOffer(o *offer, f failure) {
	for i := range o.shares {
		if s := &o.shares[i]; s.checksumJob != 0 {
			l.dropChecksum(s.checksumJob) // the engine may change the blocks under it
			l.answerConfirm(s.consumer, s.owner.claim, peerpb.Confirmed_VERDICT_MISSING)
		}
	}
	l.end(o.request, Event{Op: "offer", Code: f.code, Cause: f.cause})
	o.request, o.table, o.outcome = nil, layout.Table{}, failure{}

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
		o.consumerRanks = c.rank.Size
		for _, rank := range c.settlers {
			o.shares = append(o.shares, share{rank: rank})
		}
	}
	if s := o.share(c); s != nil && s.owner == (claimant{}) {
		s.owner = claimant{c.incarnation, claim}
	}
	if s := o.owned(c, claim); s != nil && !s.settled {
		return s
	}
	return nil
}

func (o *offer) share(c *consumer) *share {
	if o == nil || o.consumerRanks != c.rank.Size {
		return nil
	}
	for i := range o.shares {
		if o.shares[i].rank == c.rank.Index {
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
	for i := range o.shares {
		if !o.shares[i].settled {
			return
		}
	}
	l.endOffer(o, o.outcome)
}

// onClaim answers a Claim. Any wait for its offer is over (see whenOffered).
func (l *Ledger) onClaim(c *consumer, m *peerpb.Claim) {
	answer := &peerpb.Claimed{Claim: m.GetRef().GetClaim()}
	if c.heads.Count == 0 {
		answer.Verdict = peerpb.Claimed_VERDICT_UNNEEDED // with or without a lease to release
	}
	if o := l.leases.byKey[m.GetRef().GetKey()]; l.staleTicket(m) {
		answer.Verdict = peerpb.Claimed_VERDICT_RESTARTED
	} else if o != nil && c.settles {
		switch s := l.takeShare(o, c, answer.Claim); {
		case s == nil:
		case c.heads.Count == 0:
			l.settle(o, s, peerpb.Confirmed_VERDICT_HELD, failure{})
		default:
			l.setTimer(&o.deadline, l.cfg.Lease)
			answer.Verdict, answer.Lease, answer.Blocks = peerpb.Claimed_VERDICT_GRANTED, o.lease, o.table.Blocks
			answer.SkipTokens, answer.Tokens = int64(o.span.Skip), int64(o.span.End)
		}
	}
	l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Claimed{Claimed: answer}})
}

// staleTicket reports whether a claim's ticket is from an earlier incarnation.
func (l *Ledger) staleTicket(m *peerpb.Claim) bool {
	return m.GetIncarnation() != "" && m.GetIncarnation() != l.cfg.Incarnation
}

func (l *Ledger) onAbandon(c *consumer, m *peerpb.Abandon) {
	ref := m.GetClaim().GetRef()
	o := l.leases.byKey[ref.GetKey()]
	if o == nil || !c.settles || l.staleTicket(m.GetClaim()) {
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
	span := layout.Span{Skip: int(sum.GetSkipTokens()), End: int(sum.GetTokens())}
	o := l.leases.byKey[m.GetRef().GetKey()]
	s := o.owned(c, claim)
	switch {
	case s != nil && o.lease == m.Lease && s.settled:
		l.answerConfirm(c.id, claim, s.verdict)
	case s == nil || o.lease != m.Lease || o.request == nil || !o.span.Covers(span):
		l.io.LateCompletion()
		l.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_MISSING)
	case sum == nil:
		l.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_HELD)
		l.settle(o, s, peerpb.Confirmed_VERDICT_HELD, failure{})
	case s.checksumJob != 0:
		s.consumer = c.id
	default:
		s.consumer = c.id
		s.checksumJob = l.checksum(o.table, span, c.heads, func(crc uint32) {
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
