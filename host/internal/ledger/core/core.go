// Package core holds what the roles of a ledger share: the settings, the clock, the book of requests
// with their blocks and events, and the messages that both ends of a link write.
package core

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
)

const (
	// MaxLive bounds the ids whose events have not been acknowledged.
	MaxLive = 65536
	// MaxPeers bounds the producers that we have links to, and also the consumers with links to us.
	MaxPeers = 1024
)

// Config is what a ledger needs to know of its host.
type Config struct {
	Settings
	Incarnation string
	Address     string // the one in our tickets
	Cache       *layout.Geometry
	Window      int // see consumer.DefaultWindow
	Descriptors int // how many files a process may have open, or 0 for any number
}

// Settings are the part of a Config that may change while requests are live.
type Settings struct {
	Name         string
	Stall, Lease time.Duration
	Pull, Hold   time.Duration // the timeouts of requests that name none
	Attempts     int
	Checksum     bool
}

// Terms returns the settings that peers learn from a hello or a welcome, with the others left zero.
func (s Settings) Terms() Settings {
	return Settings{Name: s.Name, Stall: s.Stall, Lease: s.Lease, Checksum: s.Checksum}
}

// ProbeTimeout returns how long a probe of so many transports may take. Each can use up a stall time for
// its dial and another for its read. The rest is for the hello, and for a plugin that has to be fenced.
func (c *Config) ProbeTimeout(transports int) time.Duration {
	return time.Duration(2*transports+2) * c.Stall
}

// LinkLimit returns how many links to keep, if each costs the host or a plugin so many descriptors.
func (c *Config) LinkLimit(descriptorsEach int) int {
	if c.Descriptors == 0 {
		return MaxPeers
	}
	return min(max(c.Descriptors/descriptorsEach, 1), MaxPeers)
}

// IO is the part of ledger.IO that this package uses.
type IO interface {
	// Checksum computes the CRC of part of the arena. Checksums.Done follows.
	Checksum(job uint64, of []layout.Selection)
	// DropChecksum cancels a checksum job.
	DropChecksum(job uint64)

	// Ended reports a request's event.
	Ended(e Event)
	// LateCompletion reports an answer that was dropped, because its request was unknown, had finished
	// or had been started again.
	LateCompletion()
}

// Core is the state that every role may use.
type Core struct {
	Config    *Config
	Clock     *Clock
	Book      *Book
	Checksums *Checksums
}

// New returns a core at time zero.
func New(cfg Config, io IO) *Core {
	clock := &Clock{}
	return &Core{
		Config: &cfg, Clock: clock, Book: newBook(cfg.Cache, clock, io),
		Checksums: &Checksums{clock: clock, io: io, jobs: map[uint64]func(uint32){}},
	}
}

// Retained is this package's part of Ledger.Retained.
func (c *Core) Retained() int { return len(c.Checksums.jobs) + c.Book.retained() }

// Sorted returns m's values in key order. Ranging over it keeps the ledger deterministic, and lets the
// loop modify the map.
func Sorted[K cmp.Ordered, V any](m map[K]V) []V {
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
