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
	// Groups are in the order of the config. A cache without any has one, named kv.
	Groups []GroupStatus `json:"groups"`
	// HugePages says whether the arena is on huge pages, and HugePagesDetail why not.
	HugePages       bool   `json:"huge_pages"`
	HugePagesDetail string `json:"huge_pages_detail,omitempty"`
	// Engine is the name of the attached engine, if there is one.
	Engine string `json:"engine,omitempty"`
	// Draining is true while the host refuses new requests.
	Draining bool `json:"draining"`
	// Features names what this host can do, for an engine to test.
	Features   []string          `json:"features"`
	Transports []TransportStatus `json:"transports"`
	// Peers are the producers that this host has a link to.
	Peers []PeerStatus `json:"peers"`
	Live  Live         `json:"live"`
	// Warnings are about addresses that other machines cannot use, and about a lack of descriptors.
	Warnings []string `json:"warnings,omitempty"`
}

// GroupStatus says which bytes of the arena hold a group. Offset is a multiple of 4,096.
type GroupStatus struct {
	Name   string `json:"name"`
	Offset int    `json:"offset"`
	Bytes  int    `json:"bytes"`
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
	// LocalOnly is true if the plugin has declared that it does not reach other machines.
	LocalOnly bool `json:"local_only,omitempty"`
}

// PeerStatus is one producer.
type PeerStatus struct {
	Address string `json:"address"`
	Name    string `json:"name"`
	// Transport is the one last used. If that is not the first in the order of preference, Detail says why the
	// others were passed over.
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
		Incarnation: h.incarnation, Address: h.address,
		ArenaBytes: len(h.arena.Data), HugePages: h.arena.HugeErr == nil,
		Features: []string{"checksum", "early_tickets", "multi_rank", "groups", "attach", "open_offers", "parts"}, Peers: []PeerStatus{},
	}
	if !s.HugePages {
		s.HugePagesDetail = h.arena.HugeErr.Error()
	}
	for _, g := range h.geometry.Groups {
		s.Groups = append(s.Groups, GroupStatus{g.Name, g.Offset, g.Bytes})
	}
	s.Warnings = append(s.Warnings, h.warnings...)
	if shortage := h.driver.Descriptors.Describe(); shortage != "" {
		s.Warnings = append(s.Warnings, shortage)
	}
	h.driver.Step(func(l *ledger.Ledger) {
		s.Name, s.Engine, s.Draining, s.Live = l.Config.Name, l.Book.Attached(), l.Book.Draining(), Live(l.Book.Live())
		for _, t := range l.Plugins.Status() {
			s.Transports = append(s.Transports, TransportStatus(t))
		}
		for _, p := range l.Consumer.Peers() {
			s.Peers = append(s.Peers, PeerStatus(p))
		}
	})
	return s
}

// A Request is one that has not ended.
type Request struct {
	ID string `json:"id"`
	// Op is "offer", "hold" or "pull".
	Op string `json:"op"`
	// AgeMS is the time since its first call, in milliseconds.
	AgeMS int `json:"age_ms"`
	// Phase is "open", "offered" or "claimed" for an offer. For the others it is how far the slowest peer's part
	// has come: "claiming", "held", "following" (an open offer), "waiting" (for a plugin or a connection),
	// "reading", "diagnosing" (a read that failed), "checksumming" or "confirming"; or "stopping" once it has
	// failed. More may be added.
	Phase string `json:"phase"`
	// Peers are the producers' addresses or, for an offer, the names of the consumers that have claimed it.
	Peers     []string `json:"peers"`
	Transport string   `json:"transport,omitempty"`
	// Bytes have landed, of TotalBytes if that is known. An offer counts what has been confirmed.
	Bytes      int `json:"bytes"`
	TotalBytes int `json:"total_bytes,omitempty"`
}

// Requests lists the requests that have not ended, whoever made them.
func (h *Host) Requests() []Request {
	all := []Request{}
	h.driver.Step(func(l *ledger.Ledger) {
		for _, r := range l.Book.Requests() {
			all = append(all, Request{
				ID: r.ID, Op: r.Op, AgeMS: int(r.Age.Milliseconds()), Phase: r.Phase, Peers: append([]string{}, r.Peers...),
				Transport: r.Transport, Bytes: r.Bytes, TotalBytes: r.TotalBytes,
			})
		}
	})
	return all
}

// Metrics returns the host's metrics, to be registered with a Prometheus registry.
func (h *Host) Metrics() prometheus.Collector { return h.driver.Metrics }
