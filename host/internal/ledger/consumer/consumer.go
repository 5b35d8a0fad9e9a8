// Package consumer is the part of a ledger that copies tokens from producers.
//
// A pull (pull.go) has a source for each of its tickets (source.go). Each source claims its lease, has its
// bytes copied, and confirms the lease. An open offer is copied in several rounds (round.go).
//
// The copying is done by an errand (errand.go), which a probe has too (probe.go). An errand waits for the
// link to its producer (peer.go), is given a transport (route.go) and a connection (conn.go), may queue
// there (window.go), and is then read by a plugin (read.go).
//
// The other files deal with trouble: a plugin that ends (carrier.go), a party that falls silent
// (liveness.go), too little time (pace.go) and too many peers (room.go).
package consumer

import (
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// IO is the part of ledger.IO that this package uses.
type IO interface {
	// Connect opens a link to a producer. Side.LinkAlive, Side.LinkReply and Side.LinkDown follow.
	Connect(link uint64, address string)
	Send(link uint64, m *peerpb.Request)
	// Disconnect closes a link after delivering what was sent on it.
	Disconnect(link uint64)

	// FellBack reports that a peer was given a transport other than the most preferred. That is expected
	// if the preferred ones could never reach it, as shared memory cannot reach another machine.
	FellBack(address, transport, why string, expected bool)
	// Bypassed reports that a read could not use this preferred transport, which ought to work.
	Bypassed(transport string)
	LateCompletion()
}

// A Side is a host's state as a consumer.
type Side struct {
	cfg     *core.Config
	clock   *core.Clock
	book    *core.Book
	sums    *core.Checksums
	plugins *plugins.Set
	io      IO

	peers    map[string]*peer // by address
	links    map[uint64]*peer
	carriers map[plugins.ID]*carrier
}

// New returns a side with no pulls and no peers.
func New(c *core.Core, set *plugins.Set, io IO) *Side {
	return &Side{
		cfg: c.Config, clock: c.Clock, book: c.Book, sums: c.Checksums, plugins: set, io: io,
		peers: map[string]*peer{}, links: map[uint64]*peer{}, carriers: map[plugins.ID]*carrier{},
	}
}

// Retained is this package's part of Ledger.Retained.
func (s *Side) Retained() (n int) {
	for _, p := range s.peers {
		n += len(p.errands) + len(p.healthChecks) + len(p.pendingAbandons)
	}
	for _, k := range s.carriers {
		n += len(k.reads)
		for _, c := range k.conns {
			if c.peer.removed() || !c.routed() {
				n++
			}
		}
	}
	return n
}
