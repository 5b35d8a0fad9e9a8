// Package proofs holds what the dialers of packages gate and stream share, and lets the conformance
// suite see and steer their proofs.
package proofs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
)

// Answered counts the times that this process has been the dialer in a proof.
var Answered atomic.Uint64

// Impostor makes this process's dials act as a stranger's: they give a wrong proof, and go on whatever the answer.
// Only the suite asks for that, in the call that opens a plugin.
var Impostor atomic.Bool

// TurnedAway is what a gate that has no descriptor says in place of its nonce.
const TurnedAway = "the peer has no file descriptors"

// Run calls prove, and closes conn if that fails or if ctx ends first. Afterwards ctx has no hold on conn.
func Run(ctx context.Context, conn io.Closer, address string, prove func() error) error {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := prove()
	if !stop() {
		err = ctx.Err()
	}
	if err == nil {
		return nil
	}
	conn.Close()
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("it closed the connection (%w)", err)
	}
	return fmt.Errorf("proving the key to %s: %w", address, err)
}
