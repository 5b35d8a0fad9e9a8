package ledger

import (
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// A phase is how far a source has come. Only waiting, reading and diagnosing can repeat.
type phase int

const (
	claiming     phase = iota
	granted            // the lease is ours
	waiting            // for a plugin or a connection
	reading            // a plugin has the plan
	diagnosing         // the read failed, and the producer is being asked why
	copied             // every byte has landed
	checksumming       // our checksum is being computed
	confirming         // the producer is being asked whether the lease held
	settled            // no more messages go to the producer or are expected from it
)

// A source is the part of a pull that comes from one ticket.
type source struct {
	Ticket
	pull  *pull
	peer  *peer
	claim uint64
	phase phase

	// From the answer to the claim.
	producer *producerInfo
	lease    uint64
	offered  layout.Span
	table    layout.Table

	bytes     int    // that its read has to move
	read      *read  // set while a plugin may write for this source
	transport string // of the last read
	routing

	checksumJob uint64
	checksum    *peerpb.Checksum
}

func (s *source) ref() *peerpb.Ref { return &peerpb.Ref{Key: s.Key, Claim: s.claim} }

func (l *Ledger) claimOf(s *source) *peerpb.Claim {
	return &peerpb.Claim{Ref: s.ref(), Incarnation: s.Incarnation, WaitNs: int64(l.cfg.Stall)}
}

// sendPending sends the claim or confirm that s needs answered. It is called again for each new
// link.
func (l *Ledger) sendPending(s *source) {
	switch {
	case !s.peer.welcomed:
	case s.phase == claiming && s.pull.probe != nil:
		l.routeSource(s)
	case s.phase == claiming:
		l.io.Send(s.peer.link, &peerpb.Request{Kind: &peerpb.Request_Claim{Claim: l.claimOf(s)}})
	case s.phase == confirming:
		l.io.Send(s.peer.link, &peerpb.Request{Kind: &peerpb.Request_Confirm{
			Confirm: &peerpb.Confirm{Ref: s.ref(), Lease: s.lease, Checksum: s.checksum},
		}})
	}
}

// sourceInPhase returns the source that an answer is for. If that has ended or is in another phase,
// it counts a late completion and returns nil.
func (l *Ledger) sourceInPhase(p *peer, claim uint64, in phase) *source {
	if s := p.sources[claim]; s != nil && s.phase == in {
		return s
	}
	l.io.LateCompletion()
	return nil
}

func (l *Ledger) onClaimed(p *peer, m *peerpb.Claimed) {
	s := l.sourceInPhase(p, m.GetClaim(), claiming)
	if s == nil {
		return
	}
	s.producer = p.producer
	theirs := s.producer.cache
	needed := l.headsFrom(s).Count > 0

	switch {
	case m.Verdict == peerpb.Claimed_VERDICT_UNNEEDED && !needed:
		l.detach(s)
	case m.Verdict == peerpb.Claimed_VERDICT_RESTARTED:
		l.detach(s)
		l.fail(s.pull, failf(PeerLost, "%s has restarted since it gave this ticket", p))
	case m.Verdict != peerpb.Claimed_VERDICT_GRANTED:
		l.detach(s)
		l.fail(s.pull, failf(LeaseExpired, "%s has no lease for this ticket: it expired, was cancelled, was taken by another request or was never offered", p))
	default:
		s.phase, s.lease, s.offered = granted, m.Lease, layout.Span{Skip: int(m.SkipTokens), End: int(m.Tokens)}
		first, end := theirs.Entries(s.offered)
		s.table = layout.Table{First: first, Blocks: m.Blocks}
		if s.offered.Skip < 0 || len(m.Blocks) != end-first || len(m.Blocks) > 0 && int(slices.Max(m.Blocks)) >= theirs.Blocks {
			l.fail(s.pull, failf(Incompatible, "%s sent a block table that does not fit its tokens or its cache", p))
		}
	}
	l.advance(s.pull)
}

func (l *Ledger) headsFrom(s *source) layout.Heads {
	return layout.Reads(l.cfg.Cache.KVHeads, s.producer.cache.Rank(), l.cfg.Cache.Rank())
}

// confirmSource asks the producer whether the lease held. All of the pull's reads have finished.
func (l *Ledger) confirmSource(s *source) {
	confirm := func() {
		s.phase = confirming
		l.sendPending(s)
	}
	if !s.producer.checksum || s.pull.span.Empty() {
		confirm()
		return
	}
	span := s.pull.span
	s.phase = checksumming
	s.checksumJob = l.checksum(s.pull.table, span, l.headsFrom(s), func(crc uint32) {
		s.checksum = &peerpb.Checksum{SkipTokens: int64(span.Skip), Tokens: int64(span.End), Crc32C: crc}
		confirm()
	})
}

func (l *Ledger) onConfirmed(p *peer, m *peerpb.Confirmed) {
	s := l.sourceInPhase(p, m.GetClaim(), confirming)
	if s == nil {
		return
	}
	l.detach(s)
	switch m.Verdict {
	case peerpb.Confirmed_VERDICT_HELD:
		l.advance(s.pull)
	case peerpb.Confirmed_VERDICT_CORRUPT:
		l.fail(s.pull, failf(Corrupt, "the bytes that %s carried from %s have the checksum %08x, and the producer's differs", s.transport, p, s.checksum.GetCrc32C()))
	default:
		l.fail(s.pull, leaseEnded(p))
	}
}

func leaseEnded(p *peer) failure {
	return failf(LeaseExpired, "the lease at %s expired or was cancelled before the pull was confirmed", p)
}

// abandonSource gives up a failed pull's share, so that the producer need not wait for it to expire.
func (l *Ledger) abandonSource(s *source) {
	if s.phase == settled {
		return
	}
	l.detach(s)
	if s.pull.probe != nil {
		return
	}
	m := &peerpb.Request{Kind: &peerpb.Request_Abandon{Abandon: &peerpb.Abandon{Claim: l.claimOf(s), Code: s.pull.failure.code}}}
	if p := s.peer; p.welcomed {
		l.io.Send(p.link, m)
	} else if len(p.pendingAbandons) < MaxLive {
		p.pendingAbandons = append(p.pendingAbandons, m)
	}
}

// detach removes a source from its peer, so that a later failure of the peer does not fail the pull.
func (l *Ledger) detach(s *source) {
	s.phase, s.queuedOn = settled, nil
	delete(s.peer.sources, s.claim)
	l.dropChecksum(s.checksumJob)
}
