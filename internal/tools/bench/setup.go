package bench

import (
	"fmt"
	"strings"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

const (
	// DefaultArena is the most that a side holds unless it is told otherwise.
	DefaultArena = 2 << 30
	// minArena keeps even small requests out of the processor's caches.
	minArena = 1 << 30

	maxHosts = 256
	// smallPulls is how many one-block pulls a round has ready.
	smallPulls = 32
)

// A setup is a run worked out: the size of every cache, and what is moved in which round.
type setup struct {
	Options
	producer, consumer host.Cache // of rank 0
	tokenBytes         int        // what one token writes, over all of the consumer's ranks
	pieceBytes         int        // the keys of one layer of one of the consumer's blocks
	rounds             []round
}

func newSetup(o Options) (*setup, error) {
	if err := o.checkRanges(); err != nil {
		return nil, err
	}
	s := &setup{Options: o}
	var producerToken int
	var err error
	if s.producer, producerToken, err = o.cache(o.Producer); err != nil {
		return nil, fmt.Errorf("the producer: %w", err)
	}
	if s.consumer, s.tokenBytes, err = o.cache(o.Consumer); err != nil {
		return nil, fmt.Errorf("the consumer: %w", err)
	}
	s.pieceBytes = s.consumer.Bytes() / o.Model.Layers
	if !o.Model.MLA {
		s.pieceBytes /= 2
	}

	// Space is allotted in units of tokens that are whole blocks on both sides.
	unit := lcm(o.Producer.BlockSize, o.Consumer.BlockSize)
	unitBytes := unit * max(producerToken, s.tokenBytes)
	spare := 0
	if o.SmallPulls {
		spare = smallPulls
	}
	size := o.ArenaBytes
	if size == 0 {
		largest := 0
		for _, r := range o.Requests {
			largest = max(largest, r.entries(unit))
		}
		size = min(max(2*o.Concurrency*largest*unitBytes, minArena)+spare*unitBytes, DefaultArena)
	}
	lanesPerPeer := (o.Concurrency + o.Peers - 1) / o.Peers
	laneUnits := (size/unitBytes - spare) / (lanesPerPeer * o.Peers)
	if laneUnits < 1 {
		return nil, fmt.Errorf("an arena of %s is too small for this run: give --arena at least %s",
			arena.Size(size), arena.Size((lanesPerPeer*o.Peers+spare)*unitBytes))
	}
	s.producer.Blocks = (lanesPerPeer*laneUnits + spare) * unit / o.Producer.BlockSize
	s.consumer.Blocks = (o.Concurrency*laneUnits + spare) * unit / o.Consumer.BlockSize
	s.rounds = schedule(o.Requests, o.Concurrency, laneUnits, unit)
	if s.bytes(s.rounds...) == 0 {
		return nil, fmt.Errorf("the %d requests have no token to move", len(o.Requests))
	}
	return s, nil
}

// cache returns a cache of one block for a side's rank 0, and the bytes of a token on all its ranks.
func (o Options) cache(side Side) (c host.Cache, tokenBytes int, err error) {
	m := o.Model
	c = host.Cache{
		Model: m.ID, DType: m.DType, Layers: m.Layers, KVHeads: max(m.KVHeads/o.TP, 1), HeadSize: m.HeadSize, MLA: m.MLA,
		Blocks: 1, BlockSize: side.BlockSize, TPSize: side.TP,
	}
	for _, axis := range side.Order {
		c.Order = append(c.Order, strings.ToLower(strings.TrimSpace(axis)))
	}
	layout, err := pattern.New(pattern.Cache(c))
	if err != nil {
		return c, 0, err
	}
	return c, layout.Size() / side.BlockSize * side.TP, nil
}

// bytes returns what the rounds write, leaving out any small pulls.
func (s *setup) bytes(rounds ...round) (n int) {
	for _, r := range rounds {
		for _, lane := range r {
			for _, p := range lane {
				n += (p.Tokens - p.Skip) * s.tokenBytes
			}
		}
	}
	return n
}

func lcm(a, b int) int {
	x, y := a, b
	for y != 0 {
		x, y = y, x%y
	}
	return a / x * b
}
