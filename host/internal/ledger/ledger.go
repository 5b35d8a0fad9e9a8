// Package ledger decides all that a host does: which requests are live, who has which blocks,
// what to tell peers and plugins, and when a wait has lasted too long.
//
// A Ledger is a state machine with no I/O, no clock and no goroutine. Its methods are its inputs
// and a World takes its outputs. The same inputs give the same outputs in the same order, which
// is what lets the simulation replay a seed. It is not safe for concurrent use.
//
// The consumer's half is in pull.go (a request), peer.go (a link to a producer), route.go (the
// choice of transport) and read.go (a copy, and the rule for giving its blocks back). The
// producer's half is in offer.go and client.go. Every request ends in Ledger.end.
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

// A World carries out a ledger's decisions. Its methods must not block or call the ledger.
// Outcomes come back later, through the inputs named here. Messages belong to the World once
// passed, and the ledger does not change them afterwards.
type World interface {
	// Connect opens a link to a producer. LinkReply and LinkDown follow.
	Connect(link uint64, address string)
	Send(link uint64, m *peerpb.Request)
	// Disconnect closes a link after what was sent on it.
	Disconnect(link uint64)

	// Reply and Dismiss are Send and Disconnect for a consumer's link to us.
	Reply(client uint64, m *peerpb.Reply)
	Dismiss(client uint64)

	// Command goes to the running plugin of a transport. PluginReport follows.
	Command(transport int, c *pluginpb.Command)
	// Fence kills that plugin. PluginDown follows, once it can write no more.
	Fence(transport int, f Fence)

	// Checksum sums part of the arena. Summed follows.
	Checksum(job uint64, t layout.Table, span layout.Span, heads layout.Heads)
	// DropChecksum says that a job's result is not wanted any more.
	DropChecksum(job uint64)

	Observer
}

// An Observer is told what is worth a metric or a line in the log.
type Observer interface {
	Ended(e Event)
	// Late reports a completion for something unknown, finished or superseded, which was dropped.
	Late()
	FellBack(address, transport, why string)
}

// A Ledger is the state of one host.
type Ledger struct {
	cfg   Config
	world World
	hello *peerpb.Hello

	now    time.Duration
	timers timerHeap
	lastID uint64

	ids      map[string]*request // until the event is acknowledged
	live     Live
	events   []Event // not yet acknowledged
	lastSeq  uint64
	blocks   blockBook
	draining bool

	plugins []*plugin
	offered *peerpb.Transports // what consumers are told of the plugins

	peers map[string]*peer
	links map[uint64]*peer

	clients map[uint64]*client
	leases  leaseBook

	sums map[uint64]func(crc uint32) // by job
}

// New returns a ledger at time zero, whose plugins are starting.
func New(cfg Config, world World) *Ledger {
	l := &Ledger{
		cfg: cfg, world: world,
		hello:   &peerpb.Hello{Name: cfg.Name, Incarnation: cfg.Incarnation, Cache: cacheProto(cfg.Cache.Spec), Features: Features()},
		ids:     map[string]*request{},
		blocks:  newBlockBook(cfg.Cache),
		peers:   map[string]*peer{},
		links:   map[uint64]*peer{},
		clients: map[uint64]*client{},
		leases:  leaseBook{byKey: map[string]*offer{}, early: map[string][]*early{}},
		sums:    map[uint64]func(uint32){},
	}
	l.leases.sweep.fire = l.sweepLeases
	for i, name := range cfg.Transports {
		l.plugins = append(l.plugins, l.newPlugin(i, name))
	}
	l.publish()
	return l
}

// newID returns a number greater than any before it. Links, claims, connections, reads and jobs
// share the series, so none can be taken for another and they tell which came first.
func (l *Ledger) newID() uint64 {
	l.lastID++
	return l.lastID
}

// checksum starts a job.
func (l *Ledger) checksum(t layout.Table, span layout.Span, heads layout.Heads, then func(crc uint32)) (job uint64) {
	job = l.newID()
	l.sums[job] = then
	l.world.Checksum(job, t, span, heads)
	return job
}

// dropChecksum ends a job, if it is still under way, so that the live ones do not queue behind it.
func (l *Ledger) dropChecksum(job uint64) {
	if _, ok := l.sums[job]; ok {
		delete(l.sums, job)
		l.world.DropChecksum(job)
	}
}

// Summed takes the result of World.Checksum.
func (l *Ledger) Summed(job uint64, crc uint32) {
	then, ok := l.sums[job]
	if !ok {
		l.world.Late()
		return
	}
	delete(l.sums, job)
	then(crc)
}

// Drain makes the ledger refuse new requests. The pull of a live hold is not a new one.
func (l *Ledger) Drain() { l.draining = true }

// Draining reports whether Drain has been called.
func (l *Ledger) Draining() bool { return l.draining }

// Shutdown fails every live request. Pulls that are being read end once that has stopped.
func (l *Ledger) Shutdown() {
	for _, r := range inOrder(l.ids) {
		l.abort(r, failure{Shutdown, "the host is closing"})
	}
}

// inOrder returns m's values by key. It is how the ledger ranges over a map whenever the order
// would show, and the copy lets the loop change the map.
func inOrder[K cmp.Ordered, V any](m map[K]V) []V {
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
