package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/sdk"
)

// A wrapper adds faults to a shipped transport. It has reads cut into small slices, one at a time.
type wrapper struct {
	sdk.Transport
	env                     sdk.Env
	first                   faulty.Fault // at its start
	flip, repeatError, stop sync.Once
	leaked                  atomic.Int64
	dials                   atomic.Uint64
}

// Counters has one true count, and more names than are allowed if it is to flood.
func (w *wrapper) Counters() map[string]uint64 {
	counts := map[string]uint64{"dials": w.dials.Load()}
	if fault() == faulty.ManyCounters {
		counts[time.Now().String()] = 1
		for i := range 100 {
			counts[fmt.Sprint("peer \"\xff", i)] = 1
		}
	}
	return counts
}

func (w *wrapper) Health() error {
	switch fault() {
	case w.first:
	case faulty.Unhealthy:
		return errors.New(faulty.ErrorText)
	case faulty.StopsServing:
		w.stop.Do(func() { check(w.Close()) })
	}
	return nil
}

func (w *wrapper) Limits() sdk.Limits { return sdk.Limits{SliceBytes: faulty.SliceBytes, Parallel: 1} }

func (w *wrapper) Address() []byte {
	if fault() == faulty.HugeAddress {
		return make([]byte, 512<<10)
	}
	return w.Transport.Address()
}

func (w *wrapper) Dial(ctx context.Context, address []byte) (sdk.Conn, error) {
	if fault() == faulty.Unreachable {
		return nil, fmt.Errorf("%w: %s", sdk.ErrUnreachable, faulty.ErrorText)
	}
	w.dials.Add(1)
	inner, err := w.Transport.Dial(ctx, address)
	return wrappedConn{inner, w}, err
}

type wrappedConn struct {
	sdk.Conn
	*wrapper
}

func (c wrappedConn) Close() error { return c.Conn.Close() }

func (c wrappedConn) Read(ctx context.Context, plan sdk.Plan) error {
	if err := c.Conn.Read(ctx, plan); err != nil {
		return err
	}
	f := fault()
	for ; f == faulty.Pause || f == faulty.Unhealthy && f != c.first; f = fault() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(5 * time.Millisecond):
		}
	}

	arena := c.env.Regions[plan.DstRegion()].Data
	switch f {
	case faulty.Slow:
		time.Sleep(50 * time.Millisecond)
	case faulty.Hang:
		hang()
	case faulty.Scribble:
		scribble(arena, plan)
	case faulty.NotStopped:
		go scribble(arena, plan)
		return sdk.ErrNotStopped
	case faulty.Fail:
		return errors.New(faulty.ErrorText)
	case faulty.FlipBit:
		for s := range plan.Segments() {
			c.flip.Do(func() { arena[s.Dst+s.Len/2] ^= 4 })
		}
	case faulty.RepeatError:
		c.repeatError.Do(func() { fmt.Fprint(os.Stderr, strings.Repeat(faulty.ErrorText+"\n", 100_000)) })
	case faulty.WriteLate:
		time.AfterFunc(100*time.Millisecond, func() { zero(arena, plan) })
	case faulty.LeakDescriptors:
		if c.leaked.Add(1) <= 2000 {
			must(unix.Dup(0))
		}
	case faulty.Panic:
		panic(faulty.ErrorText)
	case faulty.Segfault:
		segfault()
	case faulty.Exit:
		os.Exit(0)
	}
	return nil
}

// scribble keeps writing to a plan's destinations for as long as the process lives.
func scribble(arena []byte, plan sdk.Plan) {
	go hang()
	for range time.Tick(time.Millisecond) {
		zero(arena, plan)
	}
}

func zero(arena []byte, plan sdk.Plan) {
	for s := range plan.Segments() {
		clear(arena[s.Dst:][:s.Len])
	}
}

// segfault takes Go's handler away first, so that the kernel ends the process.
func segfault() {
	check(unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
	var byDefault [4]uint64 // a struct sigaction
	if _, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGSEGV), uintptr(unsafe.Pointer(&byDefault)), 0, 8, 0, 0); errno != 0 {
		check(errno)
	}
	page := must(unix.Mmap(-1, 0, 1, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	page[0] = 1
}
