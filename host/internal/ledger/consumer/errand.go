package consumer

import (
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// A phase is how far an errand has come. Each is one bit, so a phase value can also be a set of them.
type phase uint16

const (
	contacting   phase = 1 << iota // the producer has not answered our claim, or for a probe our hello
	admitted                       // it has, and the errand waits for its owner to start a round
	waiting                        // for a plugin, a connection or room in the connection's window
	reading                        // a plugin has the plan
	diagnosing                     // the read failed, and the producer is being asked why
	copied                         // every byte of the round has landed
	checksumming                   // our checksum is being computed
	confirming                     // the producer is being asked whether the lease held
	settled                        // no more messages go to the producer or are expected from it

	// inRound is the phases in which the present round's bytes have yet to land.
	inRound = waiting | reading | diagnosing
)

// transitions gives the phases that may follow each phase. Any phase may also be followed by settled,
// through errand.leave.
var transitions = map[phase]phase{
	contacting:   admitted,
	admitted:     waiting | copied,                     // copied, if it has no part in this round
	waiting:      waiting | reading | copied,           // waiting again, if it is retried; copied, if a probe can only dial
	reading:      copied | diagnosing | waiting,        // waiting, if our plugin ended or the read stalled
	diagnosing:   waiting,                              // the read is run again
	copied:       admitted | checksumming | confirming, // admitted, if an open offer has grown
	checksumming: confirming,
}

// An errand is what a source and a probe have in common: the copying of bytes from one peer, with the
// choice of a transport and any retries.
type errand struct {
	owner owner
	id    uint64 // a source sends it as its claim. Ids grow with time: see core.Clock.NewID
	peer  *peer
	phase phase

	joinedAt time.Duration

	// The present round.
	bytes  int
	blocks int   // of the whole pull, for the window
	read   *read // set while a plugin may write for this errand

	transport string // of the last read
	routing
}

// An owner is a source or a probe.
type owner interface {
	// onWelcome is called each time that a link to the peer becomes usable.
	onWelcome()
	// plan returns the copies of the present round, each time that a read starts on c.
	plan(c *conn) plan.Plan
	// onCopied is called when the round's bytes have all landed.
	onCopied()

	// mayRetry is told of each attempt that has failed, and reports whether there is to be another.
	mayRetry(on *plugins.Plugin, f core.Failure) bool
	// fail must make the errand leave its peer, and cancel its read. Only the first failure counts.
	fail(core.Failure)
	failed() bool
	// onStopped is called when the read of a failed owner has ended. unfenced is set if its plugin could
	// not be killed, and so may still write.
	onStopped(unfenced core.Failure)
}

func (e *errand) in(phases phase) bool { return e.phase&phases != 0 }

// moveTo changes the phase, and reports whether transitions allows that. If not, the ledger has a bug,
// which costs one request and not the host.
func (e *errand) moveTo(next phase) (ok bool) {
	if ok = transitions[e.phase]&next != 0; ok {
		e.phase = next
	} else {
		e.owner.fail(core.Failf(core.TransportError, "a bug in kvhaul moved a request from phase %#x to %#x", e.phase, next))
	}
	return ok
}

// join makes the errand depend on the peer at an address, which is contacted if it is new.
func (e *errand) join(s *Side, address string) {
	p := s.peers[address]
	if p == nil {
		p = s.newPeer(address)
	}
	e.peer, e.phase, e.joinedAt = p, contacting, s.clock.Now()
	p.errands[e.id], p.lastUsed = e, e.id
	p.trySpare()
}

// leave settles the errand and removes it from its peer, whose later failure then no longer affects it.
func (e *errand) leave() {
	e.phase, e.queuedOn = settled, nil
	delete(e.peer.errands, e.id)
}
