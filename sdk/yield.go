package sdk

import (
	"time"

	"golang.org/x/sys/unix"
)

// A yielder lets other threads onto a worker's core between slices.
//
// A large read keeps every core busy, and Linux leaves a running thread alone for milliseconds.
// Each of the messages that a small pull takes, in four processes, would wait that long.
type yielder struct{ restUntil time.Time }

// A yield that lasts longer than longYield gave the core to a thread that is just as busy, such
// as the engine's. Yielding to that after every slice would starve the read.
const (
	longYield  = time.Millisecond
	restFactor = 8
)

func (y *yielder) yield() {
	began := time.Now()
	if began.Before(y.restUntil) {
		return
	}
	_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // it cannot fail
	if took := time.Since(began); took > longYield {
		y.restUntil = began.Add(restFactor * took)
	}
}
