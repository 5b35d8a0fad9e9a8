package producer

import (
	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A share is one consumer rank's part in a lease. The first claim takes it, and a confirm or an abandon
// settles it.
type share struct {
	rank, stage int
	owner       claimant
	ownerName   string
	link        uint64 // the newest link on which its owner has claimed or confirmed
	checksumJob uint64 // the checksum under way for its confirm
	settled     bool
	verdict     peerpb.Confirmed_Verdict
}

// A claimant identifies one source of one pull, and stays the same if the consumer reconnects.
type claimant struct {
	incarnation string
	claim       uint64
}

// takeShare returns c's share of a live offer, if it is unclaimed or already belongs to this claim.
func (o *offer) takeShare(c *consumer, claim uint64) *share {
	if !o.live() {
		return nil
	}
	// If two decoders are sent one request, the one that holds the keeper gets all of its parts.
	if kept := o.keeper.shareOf(c); kept != nil && kept.owner != (claimant{}) && kept.owner.incarnation != c.incarnation {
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
	if sh := o.shareOf(c); sh != nil && sh.owner == (claimant{}) {
		sh.owner, sh.ownerName = claimant{c.incarnation, claim}, c.name
	}
	if sh := o.owned(c, claim); sh != nil && !sh.settled {
		return sh
	}
	return nil
}

// shareOf returns the share of c's rank, whoever owns it, or nil. The offer may be nil.
func (o *offer) shareOf(c *consumer) *share {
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

// owned returns the share that a claim has taken, or nil. The offer may be nil.
func (o *offer) owned(c *consumer, claim uint64) *share {
	if sh := o.shareOf(c); sh != nil && sh.owner == (claimant{c.incarnation, claim}) {
		return sh
	}
	return nil
}

// settle closes a share, and ends the offer if it was the last.
func (o *offer) settle(sh *share, verdict peerpb.Confirmed_Verdict, f core.Failure) {
	o.side.sums.Drop(sh.checksumJob)
	sh.checksumJob, sh.settled, sh.verdict = 0, true, verdict
	if o.outcome.Code == "" {
		o.outcome = f
	}
	o.endIfSettled()
}

// staleTicket reports whether a claim's ticket is from an earlier incarnation of this host.
func (s *Side) staleTicket(m *peerpb.Claim) bool {
	return m.GetIncarnation() != "" && m.GetIncarnation() != s.cfg.Incarnation
}

// onClaim answers a Claim. Any wait for its offer is over (see early.go).
func (c *consumer) onClaim(m *peerpb.Claim) {
	answer := &peerpb.Claimed{Claim: m.GetRef().GetClaim()}
	if c.compatible && len(c.overlaps) == 0 {
		answer.Verdict = peerpb.Claimed_VERDICT_UNNEEDED // it reads nothing here, so it needs no lease
	}
	if o := c.side.leases.byKey[m.GetRef().GetKey()]; c.side.staleTicket(m) {
		answer.Verdict = peerpb.Claimed_VERDICT_RESTARTED
	} else if o != nil && c.settles && c.compatible && (m.Lease == 0 || m.Lease == o.lease) {
		sh := o.takeShare(c, answer.Claim)
		if sh != nil && m.Note != "" && len(m.Note) <= core.MaxNote {
			o.heard = m.Note
		}
		switch {
		case sh == nil:
		case len(c.overlaps) == 0:
			o.settle(sh, peerpb.Confirmed_VERDICT_HELD, core.Failure{})
		default:
			o.renew()
			sh.link = max(sh.link, c.id)
			o.grant(c, answer.Claim, nil)
			return
		}
	}
	c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Claimed{Claimed: answer}})
}

// grant sends c the block tables that it reads, as they stand. It leaves out the blocks of known, which c has
// been sent already, and which may be nil.
func (o *offer) grant(c *consumer, claim uint64, known core.Tables) {
	var tables []core.GroupTable
	for _, overlap := range c.overlaps {
		if i := overlap.Src.Index; o.Tables[i].Named {
			t := core.GroupTable{Group: overlap.Src, Table: o.Tables[i].Table}
			if known != nil {
				t.Omitted = len(known[i].Blocks)
				t.Blocks = t.Blocks[t.Omitted:]
			}
			tables = append(tables, t)
		}
	}
	c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Claimed{Claimed: &peerpb.Claimed{
		Claim: claim, Verdict: peerpb.Claimed_VERDICT_GRANTED, Lease: o.lease,
		Tables: core.TablesProto(tables), Open: o.open, Version: o.version, Note: o.note,
	}}})
}

func (c *consumer) onAbandon(m *peerpb.Abandon) {
	ref, lease := m.GetClaim().GetRef(), m.GetClaim().GetLease()
	o := c.side.leases.byKey[ref.GetKey()]
	if o == nil || !c.settles || c.side.staleTicket(m.GetClaim()) || lease != 0 && lease != o.lease {
		return
	}
	if sh := o.takeShare(c, ref.GetClaim()); sh != nil {
		o.settle(sh, peerpb.Confirmed_VERDICT_MISSING, core.Failf(core.Abandoned, "%s gave up: %s", c.name, safelog.Text(m.Code)))
	}
}

func (c *consumer) onRenew(m *peerpb.Renew) {
	answer := &peerpb.Renewed{}
	for _, ref := range m.Refs {
		o := c.side.leases.byKey[ref.GetKey()]
		if sh := o.owned(c, ref.GetClaim()); sh != nil && !sh.settled && o.live() {
			o.renew()
		} else {
			answer.Gone = append(answer.Gone, ref.GetClaim())
		}
	}
	if m.Seen != c.side.announced.Version {
		answer.Transports = c.side.announced
	}
	c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Renewed{Renewed: answer}})
}

// onConfirm tells a consumer that has stopped reading whether its lease held throughout.
func (c *consumer) onConfirm(m *peerpb.Confirm) {
	s, claim := c.side, m.GetRef().GetClaim()
	o := s.leases.byKey[m.GetRef().GetKey()]
	sh := o.owned(c, claim)
	if m.Bytes > 0 {
		s.plugins.Served(m.Transport, c.incarnation)
	}
	switch {
	case sh != nil && o.lease == m.Lease && sh.settled: // a repeated confirm gets the same answer
		s.answerConfirm(c.id, claim, sh.verdict)
	case sh == nil || o.lease != m.Lease || !o.live() || o.open:
		s.io.LateCompletion()
		s.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_MISSING)
	case m.Checksum == nil:
		o.served += o.bytesRead(c, m)
		s.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_HELD)
		o.settle(sh, peerpb.Confirmed_VERDICT_HELD, core.Failure{})
	case sh.checksumJob != 0:
		// It was repeated while we compute our checksum. Answer on the newer link, which need not be the
		// one that delivered last.
		sh.link = max(sh.link, c.id)
	default:
		o.compareChecksums(c, sh, m)
	}
}

// compareChecksums answers a confirm once we have our own checksum of what the consumer has read.
func (o *offer) compareChecksums(c *consumer, sh *share, m *peerpb.Confirm) {
	s, claim, theirs := o.side, m.GetRef().GetClaim(), m.Checksum.Crc32C
	of, ok := o.summed(c, core.ParseTables(s.cfg.Cache, m.Checksum.Tables))
	if !ok {
		s.answerConfirm(c.id, claim, peerpb.Confirmed_VERDICT_MISSING)
		return
	}
	sh.link = max(sh.link, c.id)
	sh.checksumJob = s.sums.Start(of, func(ours uint32) {
		o.served += o.bytesRead(c, m)
		verdict, f := peerpb.Confirmed_VERDICT_HELD, core.Failure{}
		if ours != theirs {
			verdict = peerpb.Confirmed_VERDICT_CORRUPT
			f = core.Failf(core.Corrupt, "%s read bytes with the checksum %08x, and ours is %08x", c.name, theirs, ours)
		}
		s.answerConfirm(sh.link, claim, verdict)
		o.settle(sh, verdict, f)
	})
}

// summed returns the parts of our cache that a consumer's checksum covers. It returns false if some of
// them were not offered to that consumer.
func (o *offer) summed(c *consumer, listed []core.GroupTable) (of []layout.Selection, ok bool) {
	for _, overlap := range c.overlaps {
		if len(listed) > 0 && listed[0].Group == overlap.Src {
			t := &o.Tables[overlap.Src.Index]
			if !t.Covers(listed[0].Span) {
				return nil, false
			}
			of, listed = append(of, overlap.Source(t.Table, listed[0].Span)), listed[1:]
		}
	}
	return of, len(listed) == 0
}

// bytesRead returns how much c says that it has read, but no more than it was offered.
func (o *offer) bytesRead(c *consumer, m *peerpb.Confirm) (most int) {
	for _, overlap := range c.overlaps {
		t := o.Tables[overlap.Src.Index].Table
		most += overlap.Source(t, t.Span).Bytes()
	}
	return int(min(m.Bytes, uint64(most)))
}

func (s *Side) answerConfirm(link, claim uint64, verdict peerpb.Confirmed_Verdict) {
	s.io.Reply(link, &peerpb.Reply{Kind: &peerpb.Reply_Confirmed{Confirmed: &peerpb.Confirmed{Claim: claim, Verdict: verdict}}})
}
