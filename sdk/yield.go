package sdk

import (
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A yielder lets other threads onto a worker's core between slices.
//
// A large read keeps every core busy, and Linux leaves a running thread alone for milliseconds.
// Each of the messages that a small pull takes, in four processes, would wait that long.
type yielder struct {
	skipUntil time.Time
	taken     int // consecutive yields in which another thread ran
	hasMoved  bool
}

const (
	// A yield that lasts longer than longYield gave the core to a thread that is just as busy, such
	// as the engine's. Yielding to that after every slice would starve the read.
	longYield  = time.Millisecond
	skipFactor = 8

	// The core counts as shared after sharedAfter consecutive yields that took emptyYield or longer.
	sharedAfter = 3
	emptyYield  = 20 * time.Microsecond
)

func (y *yielder) yield() {
	began := time.Now()
	if began.Before(y.skipUntil) {
		return
	}
	_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // it cannot fail
	took := time.Since(began)
	if took > longYield {
		y.skipUntil = began.Add(skipFactor * took)
	}
	if y.taken++; took < emptyYield {
		y.taken = 0
	}
	// In a virtual machine Linux often wakes two workers on one core, and leaves them there for
	// 10 ms beside an idle one. A worker moves only once, in case every core is busy.
	if y.taken == sharedAfter && !y.hasMoved {
		y.taken = 0
		if y.hasMoved = mayMove(); y.hasMoved {
			leaveCore()
		}
	}
}

var lastMove atomic.Pointer[time.Time]

// mayMove keeps two workers that share a core from both leaving it.
func mayMove() bool {
	last, now := lastMove.Load(), time.Now()
	return (last == nil || now.Sub(*last) > longYield) && lastMove.CompareAndSwap(last, &now)
}

// leaveCore moves this thread to another of the cores that it may use, if there is one, and does
// not bind it there.
func leaveCore() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var core uint32
	var allowed unix.CPUSet
	if _, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0); errno != 0 || unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	others := allowed
	others.Clear(int(core))
	if unix.SchedSetaffinity(0, &others) == nil {
		_ = unix.SchedSetaffinity(0, &allowed) // it holds the set that was just accepted
	}
}
