// Package ledger makes all of a host's decisions: which requests are live, which blocks they use,
// what to send to peers and plugins, and when a wait has timed out.
//
// A Ledger is a state machine with no I/O, no clock and no goroutine. Its methods are its inputs,
// and its outputs go to an [IO]. The same inputs give the same outputs in the same order, which lets
// the simulation replay a seed. It is not safe for concurrent use.
//
// The consumer's side is in pull.go (a request), source.go (one ticket of it), peer.go (the link
// to a producer), route.go (the choice of transport) and read.go (a copy by a plugin). The
// producer's side is in offer.go (leases) and consumer.go (a consumer's link). Both use hello.go
// (what hosts tell each other first), plugin.go (our plugins' state) and blocks.go (which blocks are
// in use); window.go queues reads. A method named onX handles the message X. Every request ends
// in Ledger.end. The terms are in docs/glossary.md.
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
	Name, Incarnation string
	Cache             *layout.Geometry
	Transports        []string // by preference
	Stall, Lease      time.Duration
	Attempts          int
	Checksum          bool
	Window            int // see DefaultWindow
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

	// Command goes to the running plugin of a transport. PluginReport follows.
	Command(transport int, c *pluginpb.Command)
	// Fence kills that plugin. PluginDown follows, once it can write no more.
	Fence(transport int, f Fence)

	// Checksum computes the CRC of part of the arena. ChecksumDone follows.
	Checksum(job uint64, t layout.Table, span layout.Span, heads layout.Heads)
	// DropChecksum cancels a checksum job.
	DropChecksum(job uint64)

	// Ended reports a request's event.
	Ended(e Event)
	// LateCompletion reports a dropped completion, whose request was unknown, finished or retried.
	LateCompletion()
	// FellBack reports that a peer was given a transport other than the most preferred.
	FellBack(address, transport, why string)
}

// A Ledger is the state of one host.
type Ledger struct {
	cfg   Config
	io    IO
	hello *peerpb.Hello

	now    time.Duration
	timers timerHeap
	lastID uint64

	ids      map[string]*request // until the event is acknowledged
	live     Live
	events   []Event // not yet acknowledged
	lastSeq  uint64
	blocks   blockUsage
	draining bool

	plugins   []*plugin
	announced *peerpb.Transports // the plugins' state, as last sent to consumers

	peers map[string]*peer
	links map[uint64]*peer

	consumers map[uint64]*consumer
	leases    leaseTable

	checksums map[uint64]func(crc uint32) // by job
}

// New returns a ledger at time zero, whose plugins are starting.
func New(cfg Config, io IO) *Ledger {
	l := &Ledger{
		cfg: cfg, io: io,
		hello:     &peerpb.Hello{Name: cfg.Name, Incarnation: cfg.Incarnation, Cache: cacheProto(cfg.Cache.Spec), Features: Features()},
		ids:       map[string]*request{},
		blocks:    newBlockUsage(cfg.Cache),
		peers:     map[string]*peer{},
		links:     map[uint64]*peer{},
		consumers: map[uint64]*consumer{},
		leases:    leaseTable{byKey: map[string]*offer{}, early: map[string][]*earlyMessage{}},
		checksums: map[uint64]func(uint32){},
	}
	l.leases.sweep.fire = l.sweepLeases
	for i, name := range cfg.Transports {
		p := &plugin{index: i, name: name, conns: map[uint64]*conn{}, reads: map[uint64]*read{}}
		p.heartbeat.fire = func() { l.pluginHeartbeat(p) }
		l.plugins = append(l.plugins, p)
	}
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
func (l *Ledger) checksum(t layout.Table, span layout.Span, heads layout.Heads, then func(crc uint32)) (job uint64) {
	job = l.newID()
	l.checksums[job] = then
	l.io.Checksum(job, t, span, heads)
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

// Drain makes the ledger refuse new requests. The pull of a live hold is not a new one.
func (l *Ledger) Drain() { l.draining = true }

// Draining reports whether Drain has been called.
func (l *Ledger) Draining() bool { return l.draining }

// Shutdown fails every live request. Pulls that are being read end once that has stopped.
func (l *Ledger) Shutdown() {
	for _, r := range sortedByKey(l.ids) {
		l.abort(r, failure{Shutdown, "the host is closing"})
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
