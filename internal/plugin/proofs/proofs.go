// Package proofs lets the conformance suite see and steer a plugin's use of package gate.
package proofs

import "sync/atomic"

// Answered counts the times that this process has been the dialer in a proof.
var Answered atomic.Uint64

// Impostor makes this process's dials act as a stranger's: they give a wrong proof, and go on whatever the answer.
// Only the suite asks for that, in the call that opens a plugin.
var Impostor atomic.Bool

// TurnedAway is what a gate that has no descriptor says in place of its nonce.
const TurnedAway = "the peer has no file descriptors"
