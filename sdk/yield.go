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
	taken     int // how many yields in a row have let another thread run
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
	// In a virtual machine Linux often wakes two workers on one core, and leaves them there for
	// 10 ms beside an idle one. A worker moves only once, in case every core is busy.
	if shared := y.record(began, time.Since(began)); shared && !y.hasMoved {
		if y.hasMoved = mayMove(); y.hasMoved {
			leaveCore()
		}
	}
}

// record takes how long a yield lasted, and reports whether the worker seems to share its core.
func (y *yielder) record(began time.Time, took time.Duration) (shared bool) {
	if took > longYield {
		y.skipUntil = began.Add(skipFactor * took)
	}
	if y.taken++; took < emptyYield {
		y.taken = 0
	}
	if shared = y.taken == sharedAfter; shared {
		y.taken = 0
	}
	return shared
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
	var allowed unix.CPUSet
	core, ok := currentCore()
	if !ok || unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	others := allowed
	others.Clear(core)
	if unix.SchedSetaffinity(0, &others) == nil {
		_ = unix.SchedSetaffinity(0, &allowed) // it holds the set that was just accepted
	}
}

func currentCore() (core int, ok bool) {
	var number uint32
	_, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&number)), 0, 0)
	return int(number), errno == 0
}
