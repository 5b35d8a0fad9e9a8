package consumer

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// A source is the part of a pull that comes from one ticket. It owns an errand, and adds the lease.
type source struct {
	errand
	Ticket
	pull     *pull
	waitEnds time.Duration // for its offer; 0 until it has claimed

	// From the answer to the claim.
	producer *producerInfo
	lease    uint64
	offered  core.Tables // by the index of the producer's group
	open     bool        // the offer may still grow
	version  uint64      // of the offer

	from, to     []layout.Selection // what the present round copies
	failures     int                // the attempts that it has used up
	earlierBytes int                // what the rounds before it copied

	checksumJob uint64
	checksum    *peerpb.Checksum
}

func (s *source) onWelcome()          { s.sendPending() }
func (s *source) onCopied()           { s.pull.advance() }
func (s *source) fail(f core.Failure) { s.pull.fail(f) }
func (s *source) failed() bool        { return s.pull.failed() }

// plan builds the plan anew for each attempt, since a plan is several times the size of its block tables.
func (s *source) plan(*conn) plan.Plan {
	if s.pull.startedAt == 0 {
		s.pull.startedAt = s.pull.side.clock.Now()
	}
	return layout.Plan(s.from, s.to)
}

// mayRetry uses up one of the attempts that the settings allow.
func (s *source) mayRetry(_ *plugins.Plugin, _ core.Failure) bool {
	s.failures++
	return s.failures < s.pull.side.cfg.Attempts
}

func (s *source) onStopped(unfenced core.Failure) {
	s.pull.unfenced = cmp.Or(unfenced, s.pull.unfenced)
	s.pull.endIfStopped()
}

// source returns the live source that made a claim, or nil.
func (p *peer) source(claim uint64) *source {
	if e := p.errands[claim]; e != nil {
		s, _ := e.owner.(*source)
		return s
	}
	return nil
}

// sourceIn returns the source that an answer is for. If that has ended or is in another phase, it counts
// a late completion and returns nil.
func (p *peer) sourceIn(phases phase, claim uint64) *source {
	if s := p.source(claim); s != nil && s.in(phases) {
		return s
	}
	p.side.io.LateCompletion()
	return nil
}

func (s *source) ref() *peerpb.Ref { return &peerpb.Ref{Key: s.Key, Claim: s.id} }

func (s *source) claim(wait time.Duration) *peerpb.Claim {
	return &peerpb.Claim{Ref: s.ref(), Incarnation: s.Incarnation, WaitNs: int64(wait), Lease: s.lease, Note: s.pull.note}
}

// waitLeft returns for how much longer a claim may wait for its offer. The wait begins when this is first
// called, so links that keep being replaced cannot prolong it.
func (s *source) waitLeft() time.Duration {
	now := s.pull.side.clock.Now()
	s.waitEnds = cmp.Or(s.waitEnds, now+s.pull.waitForOffer())
	return max(s.waitEnds-now, 1)
}

// sendPending sends the claim or confirm that s needs answered. It is called again for each new link. The
// claim of an open offer is repeated then too, so that the news of its growth comes on that link.
func (s *source) sendPending() {
	switch {
	case !s.peer.welcomed:
	case s.in(contacting) || s.open:
		s.peer.send(&peerpb.Request{Kind: &peerpb.Request_Claim{Claim: s.claim(s.waitLeft())}})
	case s.in(confirming):
		s.peer.send(&peerpb.Request{Kind: &peerpb.Request_Confirm{Confirm: &peerpb.Confirm{
			Ref: s.ref(), Lease: s.lease, Checksum: s.checksum, Bytes: uint64(s.earlierBytes + s.bytes), Transport: s.transport,
		}}})
	}
}

// onClaimed handles the answer to a claim, or the news that an open offer has grown.
func (p *peer) onClaimed(m *peerpb.Claimed) {
	s := p.source(m.GetClaim())
	if s == nil || !s.open {
		s = p.sourceIn(contacting, m.GetClaim())
	} else if m.Verdict == peerpb.Claimed_VERDICT_GRANTED && (m.Lease != s.lease || m.Version <= s.version) {
		return // it is not newer than what we have
	}
	if s == nil {
		return
	}
	s.producer = p.producer

	switch tables := core.ParseTables(s.producer.cache, m.Tables); {
	case m.Verdict == peerpb.Claimed_VERDICT_UNNEEDED && len(s.producer.overlaps) == 0:
		s.leave()
	case m.Verdict != peerpb.Claimed_VERDICT_GRANTED:
		s.leave()
		s.fail(p.refusedClaim(m.Verdict))
	case s.missesEarlier(tables):
		s.sendPending() // the answer to a claim has the whole tables
		return
	default:
		if s.in(contacting) {
			s.moveTo(admitted)
		}
		s.lease, s.open, s.version = m.Lease, m.Open, m.Version
		if m.Note != "" && len(m.Note) <= core.MaxNote {
			s.pull.heard = m.Note
		}
		if !s.setOffered(tables) {
			s.fail(core.Failf(core.Incompatible, "%s sent a block table that does not fit its tokens or its cache", p))
		}
	}
	s.pull.advance()
}

func (p *peer) refusedClaim(verdict peerpb.Claimed_Verdict) core.Failure {
	switch {
	case verdict == peerpb.Claimed_VERDICT_BUSY:
		return core.Failf(core.Busy, "%d claims wait for their offers at %s, which is its limit", core.MaxLive, p)
	case verdict != peerpb.Claimed_VERDICT_RESTARTED:
		return core.Failf(core.LeaseExpired, "%s has no lease for this ticket: it expired, was cancelled, was taken by another request or was never offered", p)
	case p.isThisHost():
		return core.Failf(core.PeerLost, "the ticket's address %s leads to this very host: either it is loopback here, or this host has restarted", p.address)
	}
	return core.Failf(core.PeerLost, "%s has restarted since it gave this ticket", p)
}

// missesEarlier reports whether the tables leave out blocks that we have not been sent.
func (s *source) missesEarlier(granted []core.GroupTable) bool {
	return slices.ContainsFunc(granted, func(t core.GroupTable) bool {
		return t.Group != nil && t.Omitted > 0 && (s.offered == nil || t.Omitted > len(s.offered[t.Group.Index].Blocks))
	})
}

// setOffered records a producer's tables, and reports whether they are valid.
func (s *source) setOffered(granted []core.GroupTable) bool {
	earlier := s.offered
	s.offered = make(core.Tables, len(s.producer.cache.Groups))
	for _, t := range granted {
		if t.Group == nil || t.Skip < 0 {
			return false
		}
		first, end := t.Group.Entries(t.Span)
		if t.Omitted+len(t.Blocks) != end-first || len(t.Blocks) > 0 && int(slices.Max(t.Blocks)) >= t.Group.Blocks {
			return false
		}
		if t.Omitted > 0 {
			t.Blocks = append(earlier[t.Group.Index].Blocks[:t.Omitted], t.Blocks...)
		}
		s.offered[t.Group.Index] = core.Table{Table: t.Table, Named: true}
	}
	return true
}

// confirm asks the producer whether the lease held, with our checksum if either side wants one. All of the
// pull's reads have finished.
func (s *source) confirm() {
	ask := func() {
		if s.moveTo(confirming) {
			s.sendPending()
		}
	}
	side := s.pull.side
	var summed []core.GroupTable
	var of []layout.Selection
	for o := range s.overlaps() {
		if t := s.pull.Tables[o.Dst.Index]; !t.Empty() && (side.cfg.Checksum || s.producer.checksum) {
			summed, of = append(summed, core.GroupTable{Group: o.Src, Table: layout.Table{Span: t.Span}}), append(of, o.Destination(t.Table))
		}
	}
	if of == nil {
		ask()
	} else if s.moveTo(checksumming) {
		s.checksumJob = side.sums.Start(of, func(crc uint32) {
			s.checksum = &peerpb.Checksum{Tables: core.TablesProto(summed), Crc32C: crc}
			ask()
		})
	}
}

func (p *peer) onConfirmed(m *peerpb.Confirmed) {
	s := p.sourceIn(confirming, m.GetClaim())
	if s == nil {
		return
	}
	s.leave()
	switch m.Verdict {
	case peerpb.Confirmed_VERDICT_HELD:
		s.pull.advance()
	case peerpb.Confirmed_VERDICT_CORRUPT:
		s.fail(core.Failf(core.Corrupt, "the bytes that %s carried from %s have the checksum %08x, and the producer's differs", s.transport, p, s.checksum.GetCrc32C()))
	default:
		s.fail(p.leaseEnded())
	}
}

func (p *peer) leaseEnded() core.Failure {
	if p.transports.GetClosing() {
		return core.Failf(core.LeaseExpired, "%s is being shut down, and ended the lease before the pull was confirmed", p)
	}
	return core.Failf(core.LeaseExpired, "the lease at %s expired or was cancelled before the pull was confirmed", p)
}

// abandon gives up a failed pull's share, so that the producer need not wait for it to expire.
func (s *source) abandon() {
	if s.in(settled) {
		return
	}
	s.leave()
	s.pull.side.sums.Drop(s.checksumJob)
	m := &peerpb.Request{Kind: &peerpb.Request_Abandon{Abandon: &peerpb.Abandon{Claim: s.claim(s.pull.waitForOffer()), Code: s.pull.failure.Code}}}
	if p := s.peer; p.welcomed {
		p.send(m)
	} else if len(p.pendingAbandons) < core.MaxLive {
		p.pendingAbandons = append(p.pendingAbandons, m)
	}
}

// renewAll renews the leases of all sources at this peer, in one message.
func (p *peer) renewAll() {
	var refs []*peerpb.Ref
	for _, e := range core.Sorted(p.errands) {
		if s, ok := e.owner.(*source); ok && s.lease != 0 {
			refs = append(refs, s.ref())
		}
	}
	p.sinceRenew = 0
	p.sendRenew(&peerpb.Renew{Refs: refs})
}

func (p *peer) sendRenew(m *peerpb.Renew) {
	m.Seen = p.transports.GetVersion()
	p.send(&peerpb.Request{Kind: &peerpb.Request_Renew{Renew: m}})
}

func (p *peer) onRenewed(m *peerpb.Renewed) {
	for _, claim := range m.GetGone() {
		// Our own confirm also ends the lease, so a source that is confirming waits for that answer.
		if s := p.source(claim); s != nil && !s.in(confirming) {
			s.fail(p.leaseEnded())
		}
	}
	for _, claim := range m.GetGiveWay() {
		if s := p.source(claim); s != nil {
			s.crowdOut()
		}
	}
	p.updateTransports(m.GetTransports())
}
