package host

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

// Status is a host at one moment.
type Status struct {
	Name string `json:"name"`
	// Incarnation is new each time a host is opened.
	Incarnation string `json:"incarnation"`
	// Address is the one in tickets.
	Address    string `json:"address"`
	ArenaBytes int    `json:"arena_bytes"`
	// HugePages says whether the arena is on huge pages, and HugePagesDetail why not.
	HugePages       bool   `json:"huge_pages"`
	HugePagesDetail string `json:"huge_pages_detail,omitempty"`
	// Draining is true once the host refuses new requests.
	Draining   bool              `json:"draining"`
	Features   []string          `json:"features"`
	Transports []TransportStatus `json:"transports"`
	// Peers are the producers that this host has a link to.
	Peers []PeerStatus `json:"peers"`
	Live  Live         `json:"live"`
}

// TransportStatus is the state of one plugin.
type TransportStatus struct {
	Name string `json:"name"`
	// State is "ready", "starting" (pulls wait for it) or "down" (its last start failed).
	State string `json:"state"`
	// PID is 0 unless the plugin is ready.
	PID      int    `json:"pid"`
	Restarts int    `json:"restarts"`
	Version  string `json:"version"`
	// Detail is the plugin's own line while it is ready, and otherwise why it is not.
	Detail string `json:"detail"`
}

// PeerStatus is one producer.
type PeerStatus struct {
	Address string `json:"address"`
	Name    string `json:"name"`
	// Transport is the one last used, and Detail says why any that are preferred were not.
	Transport string `json:"transport"`
	Detail    string `json:"detail,omitempty"`
}

// Live counts the requests that have not ended.
type Live struct {
	Offers int `json:"offers"`
	Holds  int `json:"holds"`
	Pulls  int `json:"pulls"`
}

// Status returns the host's present state.
func (h *Host) Status() Status {
	s := Status{
		Name: h.name, Incarnation: h.incarnation, Address: h.address,
		ArenaBytes: len(h.arena.Data), HugePages: h.arena.HugeErr == nil,
		Features: ledger.Features(), Peers: []PeerStatus{},
	}
	if !s.HugePages {
		s.HugePagesDetail = h.arena.HugeErr.Error()
	}
	h.driver.Step(func(l *ledger.Ledger) {
		s.Draining, s.Live = l.Draining(), Live(l.Live())
		for _, t := range l.Transports() {
			s.Transports = append(s.Transports, TransportStatus(t))
		}
		for _, p := range l.Peers() {
			s.Peers = append(s.Peers, PeerStatus(p))
		}
	})
	return s
}

// Metrics returns the host's metrics, to be registered with a Prometheus registry.
func (h *Host) Metrics() prometheus.Collector { return h.driver.Metrics }
