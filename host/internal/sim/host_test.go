package sim

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// A node is a place where one host after another runs.
type node struct {
	address      string
	cache        *layout.Geometry
	machine      int
	host         *host
	incarnations int
}

func (n *node) String() string { return n.address }

// A host is one incarnation: the real ledger, the ledger.IO that it calls, and its engine.
type host struct {
	process
	*run
	node        *node
	incarnation string
	ledger      *ledger.Ledger
	timerAt     time.Duration
	closing     bool
	vanished    bool // it died without a word to anyone

	arena       []byte
	settings    core.Settings
	supervisors []*supervisor // by id
	order       []*supervisor // those that have not been replaced
	links       map[uint64]*link
	consumers   []*link                 // the inbound links; a link's consumerID is its index
	payloadAt   map[*host]time.Duration // when bytes last came from each producer

	engine
}

func (r *run) newNode(address string, spec layout.Spec) *node {
	g, problems := layout.New(spec)
	if problems != nil {
		panic(problems)
	}
	n := &node{address: address, cache: g, machine: r.IntN(2)}
	r.logf("%s: %+v", n, spec)
	r.boot(n)
	return n
}

func (r *run) boot(n *node) {
	n.incarnations++
	h := &host{
		run: r, node: n, incarnation: fmt.Sprintf("%s.%d", n, n.incarnations),
		arena: make([]byte, n.cache.Bytes()), links: map[uint64]*link{}, payloadAt: map[*host]time.Duration{},
		settings: core.Settings{Name: n.address, Stall: stall, Lease: lease, Pull: longTimeout, Attempts: r.attempts, Checksum: r.checksum},
	}
	h.engine = newEngine(h)
	h.ledger = ledger.New(core.Config{
		Settings: h.settings, Incarnation: h.incarnation, Address: n.address, Cache: n.cache, Window: r.window, Descriptors: r.descriptors,
	}, h)
	if n.host = h; r.chance(2) {
		h.caller, _ = h.ledger.Book.Attach("an engine") // it is the first
	}
	for transport := range r.backends {
		h.order = append(h.order, h.newSupervisor(transport))
	}
	h.step(h.applyOrder)
	for _, s := range h.order {
		h.launch(s)
	}
}

// step gives the ledger an input, and the engine the events that come of it.
func (h *host) step(input func(*ledger.Ledger)) {
	if h.dead {
		return
	}
	if h.frozen {
		h.take(func() { h.step(input) })
		return
	}
	h.ledger.Clock.Advance(h.now)
	h.takeEvents()
	input(h.ledger)
	h.takeEvents()
	if at, ok := h.ledger.Clock.NextDeadline(); ok && (h.timerAt == 0 || at < h.timerAt) {
		h.timerAt = at
		h.at(at, func() {
			if h.timerAt == at {
				h.step(func(*ledger.Ledger) { h.timerAt = 0 })
			}
		})
	}
}

// die ends the host and its plugins, and breaks its links.
func (h *host) die() {
	h.dead = true
	for _, s := range h.supervisors {
		s.plugin.dead = true
	}
	ids := make([]uint64, 0, len(h.links))
	for id := range h.links {
		ids = append(ids, id)
	}
	slices.Sort(ids)
	for _, id := range ids {
		h.links[id].cut()
	}
	for _, l := range h.consumers {
		l.cut()
	}
	h.forgetRequests()
}

func (h *host) Checksum(job uint64, of []layout.Selection) {
	h.after(h.upTo(20*ms), func() {
		crc, _ := layout.Checksum(context.Background(), h.arena, of, layout.InTurn)
		h.step(func(l *ledger.Ledger) { l.Checksums.Done(job, crc) })
	})
}

// DropChecksum does nothing, which models a result that arrives despite the cancel.
func (*host) DropChecksum(uint64) {}

func (*host) Ended(core.Event)  {}
func (h *host) LateCompletion() { h.outcomes["late completion"]++ }

func (*host) Bypassed(string) {}

func (h *host) FellBack(address, transport, why string, _ bool) {
	h.logf("%s falls back to %s for %s: %s", h.node, transport, address, why)
}
