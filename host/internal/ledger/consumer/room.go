package consumer

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// descriptorsPerProducer is about what a plugin keeps open for each producer. We remove idle peers before
// they use up its descriptors, since a vendor's plugin may not close idle connections by itself.
const descriptorsPerProducer = 16

// peerLimit is how many peers are kept. More may be in use, up to core.MaxPeers.
func (s *Side) peerLimit() int { return s.cfg.LinkLimit(descriptorsPerProducer) }

func (p *peer) idle() bool { return len(p.errands) == 0 && len(p.pendingAbandons) == 0 }

// makeRoomForPeers removes idle peers so that the tickets' peers fit. It returns an error if too many
// peers are in use.
func (s *Side) makeRoomForPeers(tickets []Ticket) error {
	added := 0
	for _, t := range tickets {
		if s.peers[t.Address] == nil {
			added++
		}
	}
	if added == 0 {
		return nil
	}
	unused := func(p *peer) bool {
		return len(p.errands) == 0 && !slices.ContainsFunc(tickets, func(t Ticket) bool { return t.Address == p.address })
	}
	s.removeIdlePeers(len(s.peers)+added-s.peerLimit(), func(p *peer) bool { return p.idle() && unused(p) })
	s.removeIdlePeers(len(s.peers)+added-core.MaxPeers, unused) // even with abandons still to send
	if len(s.peers)+added > core.MaxPeers {
		return fmt.Errorf("%w: live requests use %d peers, and the limit is %d", core.ErrBusy, len(s.peers), core.MaxPeers)
	}
	return nil
}

// removeIdlePeers removes up to count of the peers for which idle is true, least recently used first.
func (s *Side) removeIdlePeers(count int, idle func(*peer) bool) {
	if count <= 0 {
		return
	}
	var peers []*peer
	for _, p := range s.peers {
		if idle(p) {
			peers = append(peers, p)
		}
	}
	slices.SortFunc(peers, func(a, b *peer) int { return cmp.Compare(a.lastUsed, b.lastUsed) })
	for _, p := range peers[:min(count, len(peers))] {
		p.remove()
	}
}
