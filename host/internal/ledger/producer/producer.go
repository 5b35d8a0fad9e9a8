// Package producer is the part of a ledger that lends blocks to consumers.
//
// An offer pins its blocks under a lease (offer.go), and may grow (open.go). Consumers connect to us
// (link.go). Each claims its share of a lease, renews it while it reads, and then confirms or abandons
// it (share.go). A claim may come before its offer (early.go). When several consumers overload our
// network link, we pick the pulls that give way (referee.go).
//
// The producer takes no part in the copy itself, and is not told when one begins or ends. It only answers
// afterwards whether the lease held throughout, so it is free to end a lease at any moment.
package producer

import (
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// IO is the part of ledger.IO that this package uses. It acts on the links that consumers have opened to us.
type IO interface {
	Reply(consumer uint64, m *peerpb.Reply)
	DisconnectConsumer(consumer uint64)
	LateCompletion()
}

// A Side is a host's state as a producer.
type Side struct {
	cfg     *core.Config
	clock   *core.Clock
	book    *core.Book
	sums    *core.Checksums
	plugins *plugins.Set
	io      IO

	consumers map[uint64]*consumer
	leases    leaseTable
	early     waitingRoom
	referee   referee
	announced *peerpb.Transports // the plugins' state, as last sent to consumers
}

// New returns a side with no offers and no consumers.
func New(c *core.Core, set *plugins.Set, io IO) *Side {
	s := &Side{
		cfg: c.Config, clock: c.Clock, book: c.Book, sums: c.Checksums, plugins: set, io: io,
		consumers: map[uint64]*consumer{},
		leases:    leaseTable{byKey: map[string]*offer{}},
		early:     waitingRoom{clock: c.Clock, byKey: map[string]map[claimant]*earlyMessage{}},
	}
	s.early.links = s.consumers
	s.leases.sweep.Fire, s.referee.tick.Fire = s.sweepLeases, s.pickWhoGivesWay
	s.Announce()
	return s
}

// Announce sends every consumer the state of our plugins.
func (s *Side) Announce() {
	s.announced = &peerpb.Transports{Version: s.clock.NewID(), Closing: s.book.Closing()}
	for _, p := range s.plugins.InUse() {
		s.announced.List = append(s.announced.List, p.Announcement())
	}
	for _, c := range core.Sorted(s.consumers) {
		if c.saidHello() {
			s.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Transports{Transports: s.announced}})
		}
	}
}

// Retained is this package's part of Ledger.Retained.
func (s *Side) Retained() int {
	return len(s.leases.byKey) + len(s.leases.ended) + len(s.early.byKey) + s.early.total
}
