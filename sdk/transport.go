// Package sdk is what a kvhaul transport plugin is written with.
//
// A plugin is a program whose main calls [Serve]. It implements [Transport], which lets peers
// read this host's memory and dials theirs, and [Conn], which copies from one peer. Serve does the
// rest: the handshake with the host, mapping the memory, checking each plan against the bounds of
// both sides, cutting it into slices, reporting progress and sharing a connection fairly.
//
// One rule keeps an engine's cache safe: when [Conn.Read] has returned, it writes nothing more,
// or it says so with [ErrNotStopped]. To that end a plugin starts no other process, and never has
// a read carried out as a write by the peer's hardware: killing the plugin would stop neither.
package sdk

import (
	"context"
	"errors"
)

// A Transport is one way to move bytes between hosts. From its construction until Close it
// serves reads of this host's regions to peers that have its address.
type Transport interface {
	// Address returns what a peer's Dial needs, at most 256 KiB. It is called once. The host gives
	// it only to authenticated peers, so it may hold a key.
	Address() []byte

	// Dial connects to the transport that returned address, which may be stale or garbage.
	// It returns soon after ctx ends, and ctx has no hold on the Conn afterwards.
	// Dials run concurrently, also to the same address.
	Dial(ctx context.Context, address []byte) (Conn, error)

	// Close stops serving, and waits for no peer. It is called once, after every Conn has been closed.
	// A plugin that is killed never gets the call, so it should own nothing that outlives a process.
	Close() error
}

// A Conn reads from one peer.
type Conn interface {
	// Read copies the plan's segments from the peer's memory into ours. The plan is never empty,
	// and lies within both. Up to Limits.Parallel reads run at once, and they must not wait for
	// reads from other peers.
	//
	// Once Read has returned it writes nothing more, unless its error is ErrNotStopped. When ctx
	// ends it should stop. If it cannot, it may go on waiting or return ErrNotStopped: either way
	// the host kills the plugin. A Conn stays usable after a read is cancelled.
	Read(ctx context.Context, plan Plan) error

	// Close frees all that is held for the peer. It is called once, when no Read is running, and
	// does not wait for the peer.
	Close() error
}

// These errors tell the host what to do next. Wrap them to add the reason, and use
// [errors.Join] where ErrNotStopped applies along with another.
var (
	// ErrUnreachable means that this transport cannot reach this peer, and retrying will not help.
	// The host goes on to its next transport.
	ErrUnreachable = errors.New("the peer cannot be reached this way")

	// ErrPeerGone means that the peer's plugin has gone away, or that the connection to it is lost.
	ErrPeerGone = errors.New("the peer is gone")

	// ErrCorrupt means that bytes were damaged on their way, and that reading them again did not help.
	ErrCorrupt = errors.New("the bytes were damaged on their way")

	// ErrNotStopped means that bytes of a failed read may still land. The host kills the plugin
	// before it gives the blocks back, and runs the plugin's other reads again.
	ErrNotStopped = errors.New("the read could not be stopped")
)

// Limits says how plans are cut up for Read. A zero field takes its default.
type Limits struct {
	// SliceBytes is the most that one Read is given: 4 MiB by default. Other pulls get their turn
	// between slices, so one should take milliseconds. Where it may take seconds, call [Progress].
	SliceBytes int

	// Parallel is how many reads run at once on one Conn: by default as many as there are cores,
	// up to 8.
	Parallel int
}

// A Limiter is a Transport with limits of its own. Limits is called once.
type Limiter interface {
	Limits() Limits
}

// A Describer is a Transport that adds a line to the host's status, such as the device in use.
// Describe is called a few times a second, alongside all else, and must not block.
type Describer interface {
	Describe() string
}

// A Counter is a Transport with counts of its own for the host's metrics, such as retransmissions. Counters is
// called a few times a second, and must not block. It returns a new map each time. Counts must never fall. A
// plugin may use 32 names in its life, of up to 128 bytes each.
type Counter interface {
	Counters() map[string]uint64
}

// A HealthChecker is a Transport that can tell when only a new process will work, as after the loss of its device.
// Health is called a few times a second, and must not block. Upon an error the host logs it, restarts the plugin
// and runs its reads again. Do not return an error for a peer's fault.
type HealthChecker interface {
	Health() error
}
