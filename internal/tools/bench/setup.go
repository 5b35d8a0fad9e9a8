package bench

import (
	"cmp"
	"fmt"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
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
	sizes                         // the consumer's
	pieceBytes         int        // the keys of one layer of one of the consumer's blocks
	rounds             []round
}

// sizes are the bytes of a token and of a request's state, over all of a side's ranks.
type sizes struct{ tokenBytes, stateBytes int }

func newSetup(o Options) (*setup, error) {
	if err := o.checkRanges(); err != nil {
		return nil, err
	}
	s := &setup{Options: o}
	theirs, err := o.sizesOf(o.Producer)
	if err != nil {
		return nil, fmt.Errorf("the producer: %w", err)
	}
	if s.sizes, err = o.sizesOf(o.Consumer); err != nil {
		return nil, fmt.Errorf("the consumer: %w", err)
	}
	attention := groups(o.Model)[0]
	s.pieceBytes = s.tokenBytes * o.Consumer.BlockSize / (o.Consumer.TP * attention.Layers * attention.Vectors)

	// Space is allotted in units of tokens that are whole blocks on both sides.
	unit := lcm(o.Producer.BlockSize, o.Consumer.BlockSize)
	unitBytes, stateBytes := unit*max(theirs.tokenBytes, s.tokenBytes), max(theirs.stateBytes, s.stateBytes)
	spare, largest := 0, 0
	if o.SmallPulls {
		spare = smallPulls
	}
	for _, r := range o.Requests {
		largest = max(largest, r.entries(unit)*unitBytes+stateBytes)
	}
	size := cmp.Or(o.ArenaBytes, min(max(2*o.Concurrency*largest, minArena)+spare*unitBytes, DefaultArena))
	tracksPerPeer := (o.Concurrency + o.Peers - 1) / o.Peers
	trackBytes := (size - spare*unitBytes) / (tracksPerPeer * o.Peers)
	trackParts := maxRoundParts
	if stateBytes > 0 { // then any part may need a state
		trackParts = max(trackBytes/largest, 1)
	}
	trackUnits := (trackBytes - trackParts*stateBytes) / unitBytes
	if trackUnits < 1 {
		return nil, fmt.Errorf("an arena of %s is too small for this run: give --arena at least %s",
			arena.Size(size), arena.Size(tracksPerPeer*o.Peers*(unitBytes+stateBytes)+spare*unitBytes))
	}
	s.producer = o.cache(o.Producer, (tracksPerPeer*trackUnits+spare)*unit, tracksPerPeer*trackParts)
	s.consumer = o.cache(o.Consumer, (o.Concurrency*trackUnits+spare)*unit, o.Concurrency*trackParts)
	s.rounds = schedule(o.Requests, o.Concurrency, trackParts, trackUnits, unit)
	if s.bytes(s.rounds...) == 0 {
		return nil, fmt.Errorf("the %d requests have no token to move", len(o.Requests))
	}
	return s, nil
}

func (o Options) sizesOf(side Side) (s sizes, _ error) {
	layouts, err := rig.Layouts(o.cache(side, side.BlockSize, 1), nil)
	if err != nil {
		return s, err
	}
	s.tokenBytes = layouts[0].Size() / side.BlockSize * side.TP
	for _, state := range layouts[1:] {
		s.stateBytes += state.Size() * side.TP
	}
	return s, nil
}

// bytes returns what the rounds write, leaving out any small pulls.
func (s *setup) bytes(rounds ...round) (n int) {
	for _, r := range rounds {
		for _, track := range r {
			for _, p := range track {
				n += (p.Tokens - p.Skip) * s.tokenBytes
				if p.last {
					n += s.stateBytes
				}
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
