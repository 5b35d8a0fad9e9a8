package ledger

import (
	"cmp"
	"fmt"
	"slices"
)

// Links give way, least recently used first, before they use up the descriptors of the host or of
// its plugins. A plugin keeps several for each producer, and can spare none of its own accord
// unless it was written to.
const (
	descriptorsPerProducer = 16
	descriptorsPerConsumer = 4
)

func (l *Ledger) linkLimit(descriptorsEach int) int {
	if l.cfg.Descriptors == 0 {
		return MaxPeers
	}
	return min(max(l.cfg.Descriptors/descriptorsEach, 1), MaxPeers)
}

// peerLimit is how many peers are kept. More may be in use, up to MaxPeers.
func (l *Ledger) peerLimit() int { return l.linkLimit(descriptorsPerProducer) }

func (p *peer) idle() bool { return len(p.sources) == 0 && len(p.pendingAbandons) == 0 }

// makeRoomForPeers removes idle peers in favour of the tickets', or refuses them if too many are in use.
func (l *Ledger) makeRoomForPeers(tickets []Ticket) error {
	added := 0
	for _, t := range tickets {
		if l.peers[t.Address] == nil {
			added++
		}
	}
	if added == 0 {
		return nil
	}
	unused := func(p *peer) bool {
		return len(p.sources) == 0 && !slices.ContainsFunc(tickets, func(t Ticket) bool { return t.Address == p.address })
	}
	l.removeIdlePeers(len(l.peers)+added-l.peerLimit(), func(p *peer) bool { return p.idle() && unused(p) })
	l.removeIdlePeers(len(l.peers)+added-MaxPeers, unused) // even with abandons still to send
	if len(l.peers)+added > MaxPeers {
		return fmt.Errorf("%w: live requests use %d peers, and the limit is %d", ErrBusy, len(l.peers), MaxPeers)
	}
	return nil
}

// removeIdlePeers removes up to count of the peers that are idle.
func (l *Ledger) removeIdlePeers(count int, idle func(*peer) bool) {
	if count <= 0 {
		return
	}
	var peers []*peer
	for _, p := range l.peers {
		if idle(p) {
			peers = append(peers, p)
		}
	}
	slices.SortFunc(peers, func(a, b *peer) int { return cmp.Compare(a.lastUsed, b.lastUsed) })
	for _, p := range peers[:min(count, len(peers))] {
		l.removePeer(p)
	}
}

// makeRoomForConsumer closes links until there is room for one more. Their consumers connect again
// when they need to. One that is still saying hello would take that for a refusal, so it is spared
// below MaxPeers.
func (l *Ledger) makeRoomForConsumer() {
	limit := l.linkLimit(descriptorsPerConsumer)
	if len(l.consumers) < limit {
		return
	}
	consumers := sortedByKey(l.consumers)
	slices.SortStableFunc(consumers, func(a, b *consumer) int { return cmp.Compare(a.lastUsed, b.lastUsed) })
	for _, c := range consumers {
		if n := len(l.consumers); n >= MaxPeers || n >= limit && c.welcomed {
			l.disconnectConsumer(c)
		}
	}
}
