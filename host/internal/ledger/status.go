package ledger

import "github.com/kvhaul/kvhaul/host/internal/peerpb"

// Live, TransportStatus and PeerStatus are the types of the same names in package host.
type (
	Live struct{ Offers, Holds, Pulls int }

	TransportStatus struct {
		Name, State     string
		PID, Restarts   int
		Version, Detail string
	}

	PeerStatus struct{ Address, Name, Transport, Detail string }
)

var stateNames = map[peerpb.Transport_State]string{starting: "starting", ready: "ready", down: "down"}

// Live counts the requests that have not ended.
func (l *Ledger) Live() Live { return l.live }

// Transports describes the plugins, in order of preference.
func (l *Ledger) Transports() []TransportStatus {
	var all []TransportStatus
	for _, p := range l.plugins {
		s := TransportStatus{Name: p.name, State: stateNames[p.state], Restarts: max(int(p.lastEpoch)-1, 0), Version: p.info.Version, Detail: p.why}
		if p.state == ready {
			s.PID, s.Detail = p.info.PID, p.info.Detail
		}
		all = append(all, s)
	}
	return all
}

// Peers describes the producers that have welcomed us.
func (l *Ledger) Peers() []PeerStatus {
	var all []PeerStatus
	for _, p := range sortedByKey(l.peers) {
		if p.producer != nil {
			all = append(all, PeerStatus{p.address, p.producer.name, p.lastTransport, p.fallbackReason})
		}
	}
	return all
}

// Retained counts the state that the ledger keeps for requests, so that tests can detect leaks. It
// returns to 0 once all have ended, their events are acknowledged and a lease time has passed.
func (l *Ledger) Retained() int {
	n := len(l.evicted) + len(l.checksums) + len(l.leases.byKey) + len(l.leases.ended) + len(l.leases.early) + l.leases.waiting
	for _, a := range l.accounts() {
		n += len(a.ids) + len(a.events) + a.blocks
	}
	for _, group := range l.blocks {
		for _, users := range group.users {
			if users != 0 {
				n++
			}
		}
	}
	for _, p := range l.peers {
		n += len(p.sources) + len(p.healthChecks) + len(p.pendingAbandons)
	}
	n += len(l.slots) - len(l.plugins)
	for _, p := range l.slots {
		n += len(p.reads) + len(p.checks)
		for _, c := range p.conns {
			if l.peers[c.peer.address] != c.peer || c.route.conn != c {
				n++
			}
		}
	}
	return n
}
