// Package liveness decides when a peer, a plugin or a connection has been silent for too long.
//
// There is one rule: a party is overdue when it has given no sign of life for its whole patience,
// counting only the time in which a sign could have reached us. Each party has a [Watch], and these are
// all of them:
//
//	party         sign of life          patience          when it is overdue
//	our plugin    a pong                the stall time*   it is fenced
//	connection    payload               the stall time*   its pulls fail as stalled, or its dial fails
//	producer      a message or payload  the stall time    its pulls fail as stalled (peer_lost if it never answered)
//	its link      any byte              two heartbeats    a spare link is opened
//	spare link    any byte              one heartbeat     it is replaced
//	consumer      a message             the stall time    its link is closed
//
// (*) One second at most, if a plugin at either end has been replaced or has ended. The reads can then
// start over with its successor, so there is no reason to wait.
//
// The first four are timed in [Beats], which leave out the time in which we could not have heard:
//
//   - For all four: while the host itself is frozen, no heartbeat fires, so it blames nobody when it resumes.
//   - For connections: while our plugin owes a pong, the time counts against the plugin and not against
//     them. A frozen plugin is thus not mistaken for a stalled peer.
//
// The last two are timed by the ledger's clock, since replacing a link by mistake fails no request.
//
// In two cases we learn only afterwards that a party had no fair chance, and call [Watch.ForgiveAllBut].
// Both are in consumer/liveness.go.
package liveness

import "time"

// A Clock tells how much time has counted so far.
type Clock interface{ Now() time.Duration }

// Beats is a Clock that moves only when a heartbeat fires, and then by one interval, however late that is.
type Beats struct{ total time.Duration }

// Beat counts one interval.
func (b *Beats) Beat(interval time.Duration) { b.total += interval }

// Now returns the sum of the intervals.
func (b *Beats) Now() time.Duration { return b.total }

// A Watch measures one party's silence.
type Watch struct {
	clock    Clock
	lastSign time.Duration
}

// NewWatch returns a watch whose silence begins now.
func NewWatch(clock Clock) Watch { return Watch{clock, clock.Now()} }

// Reset ends the silence: the party has given a sign of life, or we have only now begun to expect one.
func (w *Watch) Reset() { w.ForgiveAllBut(0) }

// ForgiveAllBut sets the silence to d.
func (w *Watch) ForgiveAllBut(d time.Duration) { w.lastSign = w.clock.Now() - d }

// Silence returns the time that has counted since the last sign of life.
func (w *Watch) Silence() time.Duration { return w.clock.Now() - w.lastSign }

// Overdue reports whether the silence has used up the patience.
func (w *Watch) Overdue(patience time.Duration) bool { return w.Silence() >= patience }
