// Package ledger makes all of a host's decisions: which requests are live, which blocks they use,
// what to send to peers and plugins, and when a wait has timed out.
//
// A Ledger is a state machine with no I/O, no clock and no goroutine. Its methods are its inputs,
// and its outputs go to an [IO]. The same inputs give the same outputs in the same order, which lets
// the simulation replay a seed. It is not safe for concurrent use.
//
//   - The consumer's side: pull.go (a request), resolve.go (which tokens it moves), source.go (one
//     ticket of it), peer.go (the link to a producer), route.go (the choice of transport), window.go
//     (the queue for a connection) and read.go (a copy by a plugin).
//   - The producer's side: offer.go (leases), open.go (those that grow), early.go (tickets ahead of them) and consumer.go (a
//     consumer's link).
//   - Both: engine.go (who makes requests), hello.go and wire.go (what hosts tell each other),
//     plugin.go and health.go (our plugins' state), tables.go and blocks.go (which blocks are in use), status.go and
//     explain.go (what an operator sees).
//   - When an operator changes things: settings.go, and replace.go (plugins that make way for others).
//   - When things are scarce: silence.go (a link that says nothing), room.go (too many links), and
//     overload.go, pace.go and referee.go (too little time).
//
// A method named onX handles the message X. Every request ends in Ledger.end. The terms are in
// docs/glossary.md.
package ledger

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

const (
	// MaxLive bounds the ids whose events have not been acknowledged.
	MaxLive = 65536
	// MaxPeers bounds the producers that we have links to, and also the consumers with links to us.
	MaxPeers = 1024
	// CancelGrace is how long a plugin has to answer a cancelled read before it is fenced.
	CancelGrace = time.Second
)

// Config is what a ledger needs to know of its host.
type Config struct {
	Settings
	Incarnation string
	Cache       *layout.Geometry
	Window      int // see DefaultWindow
	Descriptors int // that a process may have open, or 0 for any number
}

// IO carries out a ledger's decisions: package driver does it for real, and package sim in a model.
// Its methods must not block or call the ledger. Results come back later, through the inputs named
// here. The ledger does not change a message after passing it.
type IO interface {
	// Connect opens a link to a producer. LinkReply and LinkDown follow.
	Connect(link uint64, address string)
	Send(link uint64, m *peerpb.Request)
	// Disconnect closes a link after delivering what was sent on it.
	Disconnect(link uint64)

	// Reply and DisconnectConsumer act on a link that a consumer opened to us.
	Reply(consumer uint64, m *peerpb.Reply)
	DisconnectConsumer(consumer uint64)

	// Command goes to the running plugin of a slot. PluginReport follows.
	Command(slot int, c *pluginpb.Command)
	// Fence kills that plugin. PluginDown follows, once it can write no more.
	Fence(slot int, f Fence)
	// Release stops a slot's plugin for good. It has no reads, and nothing more need be said of it.
	Release(slot int)

	// Checksum computes the CRC of part of the arena. ChecksumDone follows.
	Checksum(job uint64, of []layout.Selection)
	// DropChecksum cancels a checksum job.
	DropChecksum(job uint64)

	// Ended reports a request's event.
	Ended(e Event)
	// LateCompletion reports a dropped completion, whose request was unknown, finished or retried.
	LateCompletion()
	// FellBack reports that a peer was given a transport other than the most preferred.
	// That is expected if none of the others could ever reach it.
	FellBack(address, transport, why string, expected bool)
	// Bypassed reports a read that went round a preferred transport which ought to work.
	Bypassed(transport string)
}

// A Ledger is the state of one host.
type Ledger struct {
	cfg   Config
	io    IO
	hello *peerpb.Hello

	now    time.Duration
	timers timerHeap
	lastID uint64

	anyone   *account
	engine   *account // nil unless one is attached
	live     Live
	evicted  []*request // the live ones that an Attach or a Detach is ending
	unfenced bool       // a pull has ended as Unfenced
	closing  bool
	drained  bool // by an operator, who may undo it

	blocks      []blockUsage // by group
	totalBlocks int

	plugins   []*plugin       // by preference
	slots     map[int]*plugin // those, and the ones that are retiring
	lineages  map[string]*lineage
	announced *peerpb.Transports // the plugins' state, as last sent to consumers

	peers map[string]*peer
	links map[uint64]*peer

	consumers map[uint64]*consumer
	leases    leaseTable
	referee   referee

	checksums map[uint64]func(crc uint32) // by job
}

// New returns a ledger at time zero. SetTransports gives it its plugins.
func New(cfg Config, io IO) *Ledger {
	l := &Ledger{
		cfg: cfg, io: io,
		hello:     newHello(cfg),
		anyone:    newAccount(Anyone, ""),
		slots:     map[int]*plugin{},
		lineages:  map[string]*lineage{},
		peers:     map[string]*peer{},
		links:     map[uint64]*peer{},
		consumers: map[uint64]*consumer{},
		leases:    leaseTable{byKey: map[string]*offer{}, early: map[string][]*earlyMessage{}},
		checksums: map[uint64]func(uint32){},
	}
	for _, g := range cfg.Cache.Groups {
		l.blocks, l.totalBlocks = append(l.blocks, newBlockUsage(g)), l.totalBlocks+g.Blocks
	}
	l.leases.sweep.fire = l.sweepLeases
	l.announceTransports()
	return l
}

// newID returns a number greater than any before it. Links, claims, connections, reads and jobs
// share one sequence, so ids never collide and comparing two tells which came first.
func (l *Ledger) newID() uint64 {
	l.lastID++
	return l.lastID
}

// checksum starts a checksum job, and calls then with its result unless it is dropped first.
func (l *Ledger) checksum(of []layout.Selection, then func(crc uint32)) (job uint64) {
	job = l.newID()
	l.checksums[job] = then
	l.io.Checksum(job, of)
	return job
}

// dropChecksum cancels a job if it is still running, so that other jobs do not queue behind it.
func (l *Ledger) dropChecksum(job uint64) {
	if _, ok := l.checksums[job]; ok {
		delete(l.checksums, job)
		l.io.DropChecksum(job)
	}
}

// ChecksumDone handles the result of IO.Checksum.
func (l *Ledger) ChecksumDone(job uint64, crc uint32) {
	then, ok := l.checksums[job]
	if !ok {
		l.io.LateCompletion()
		return
	}
	delete(l.checksums, job)
	then(crc)
}

// Drain makes the ledger refuse new requests for good. The pull of a live hold is not a new one.
func (l *Ledger) Drain() {
	if !l.closing {
		l.closing = true
		l.announceTransports()
	}
}

// Closing reports whether Drain has been called.
func (l *Ledger) Closing() bool { return l.closing }

// SetDrained is like Drain, but can be undone, which Drain cannot.
func (l *Ledger) SetDrained(drained bool) error {
	if l.closing && !drained {
		return ErrShutdown
	}
	l.drained = drained
	return nil
}

// Draining reports whether new requests are refused, for either reason.
func (l *Ledger) Draining() bool { return l.closing || l.drained }

// Shutdown fails every live request. Pulls that are being read end once that has stopped.
func (l *Ledger) Shutdown() {
	for _, a := range l.accounts() {
		for _, r := range sortedByKey(a.ids) {
			l.abort(r, failure{Shutdown, "the host is closing"})
		}
	}
}

// sortedByKey returns m's values in key order. Ranging over it keeps the ledger deterministic, and
// lets the loop modify the map.
func sortedByKey[K cmp.Ordered, V any](m map[K]V) []V {
	if len(m) == 0 {
		return nil
	}
	keys := slices.AppendSeq(make([]K, 0, len(m)), maps.Keys(m))
	slices.Sort(keys)
	values := make([]V, len(keys))
	for i, k := range keys {
		values[i] = m[k]
	}
	return values
}
