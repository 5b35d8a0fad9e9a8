package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// A phase is how far a source has come. Those from granted to copied can repeat.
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

	attached time.Duration // to its peer

	// From the answer to the claim.
	producer *producerInfo
	lease    uint64
	offered  tables // by the index of the producer's group
	open     bool   // the offer may still grow
	version  uint64 // of the offer

	from, to []layout.Selection // what it moves in the present round

	bytes     int    // likewise
	earlier   int    // bytes, of the rounds before
	read      *read  // set while a plugin may write for this source
	transport string // of the last read
	routing

	checksumJob uint64
	checksum    *peerpb.Checksum
}

func (s *source) ref() *peerpb.Ref { return &peerpb.Ref{Key: s.Key, Claim: s.claim} }

func (l *Ledger) claimOf(s *source) *peerpb.Claim {
	return &peerpb.Claim{Ref: s.ref(), Incarnation: s.Incarnation, WaitNs: int64(cmp.Or(s.pull.offerWait, l.cfg.Stall)), Lease: s.lease}
}

// inRound reports whether s has yet to finish the present round's read.
func (s *source) inRound() bool { return granted < s.phase && s.phase < copied }

// sendPending sends the claim or confirm that s needs answered. It is called again for each new
// link.
func (l *Ledger) sendPending(s *source) {
	switch {
	case !s.peer.welcomed:
	case s.phase == claiming && s.pull.probe != nil:
		l.routeSource(s)
	case s.phase == claiming || s.open:
		l.io.Send(s.peer.link, &peerpb.Request{Kind: &peerpb.Request_Claim{Claim: l.claimOf(s)}})
	case s.phase == confirming:
		l.io.Send(s.peer.link, &peerpb.Request{Kind: &peerpb.Request_Confirm{
			Confirm: &peerpb.Confirm{Ref: s.ref(), Lease: s.lease, Checksum: s.checksum, Bytes: uint64(s.earlier + s.bytes), Transport: s.transport},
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
	s := p.sources[m.GetClaim()]
	if s == nil || !s.open {
		s = l.sourceInPhase(p, m.GetClaim(), claiming)
	} else if m.Verdict == peerpb.Claimed_VERDICT_GRANTED && (m.Lease != s.lease || m.Version <= s.version) {
		return // it repeats an earlier one
	}
	if s == nil {
		return
	}
	s.producer = p.producer
	needed := len(s.producer.overlaps) > 0

	switch {
	case m.Verdict == peerpb.Claimed_VERDICT_UNNEEDED && !needed:
		l.detach(s)
	case m.Verdict == peerpb.Claimed_VERDICT_RESTARTED && p.producer.incarnation == l.cfg.Incarnation:
		l.detach(s)
		l.fail(s.pull, failf(PeerLost, "the ticket's address %s leads to this very host: either it is loopback here, or this host has restarted", p.address))
	case m.Verdict == peerpb.Claimed_VERDICT_RESTARTED:
		l.detach(s)
		l.fail(s.pull, failf(PeerLost, "%s has restarted since it gave this ticket", p))
	case m.Verdict != peerpb.Claimed_VERDICT_GRANTED:
		l.detach(s)
		l.fail(s.pull, failf(LeaseExpired, "%s has no lease for this ticket: it expired, was cancelled, was taken by another request or was never offered", p))
	default:
		s.phase, s.lease, s.open, s.version = max(s.phase, granted), m.Lease, m.Open, m.Version
		if !s.setOffered(parseTables(s.producer.cache, m.Tables)) {
			l.fail(s.pull, failf(Incompatible, "%s sent a block table that does not fit its tokens or its cache", p))
		}
	}
	l.advance(s.pull)
}

// setOffered records a producer's tables, and reports whether they are valid.
func (s *source) setOffered(granted []groupTable) bool {
	s.offered = make(tables, len(s.producer.cache.Groups))
	for _, t := range granted {
		if t.group == nil || t.Skip < 0 {
			return false
		}
		first, end := t.group.Entries(t.Span)
		if len(t.Blocks) != end-first || len(t.Blocks) > 0 && int(slices.Max(t.Blocks)) >= t.group.Blocks {
			return false
		}
		s.offered[t.group.Index] = table{Table: t.Table, named: true}
	}
	return true
}

// confirmSource asks the producer whether the lease held. All of the pull's reads have finished.
func (l *Ledger) confirmSource(s *source) {
	confirm := func() {
		s.phase = confirming
		l.sendPending(s)
	}
	var summed []groupTable
	var of []layout.Selection
	for _, o := range s.producer.overlaps {
		if t := s.pull.tables[o.Dst.Index]; !t.Empty() && (l.cfg.Checksum || s.producer.checksum) {
			summed, of = append(summed, groupTable{o.Src, layout.Table{Span: t.Span}}), append(of, o.Destination(t.Table))
		}
	}
	if of == nil {
		confirm()
		return
	}
	s.phase = checksumming
	s.checksumJob = l.checksum(of, func(crc uint32) {
		s.checksum = &peerpb.Checksum{Tables: tablesProto(summed), Crc32C: crc}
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
	if p.transports.GetClosing() {
		return failf(LeaseExpired, "%s is being shut down, and ended the lease before the pull was confirmed", p)
	}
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
