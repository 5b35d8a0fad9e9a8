package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/testing/rogue"
	"github.com/kvhaul/kvhaul/sdk"
)

type transport struct {
	sdk.Transport
	env             sdk.Env
	flip, nag, leak sync.Once
}

func (t *transport) Limits() sdk.Limits { return sdk.Limits{SliceBytes: rogue.SliceBytes, Parallel: 1} }

func (t *transport) Address() []byte {
	if mode() == rogue.HugeAddress {
		return make([]byte, 512<<10)
	}
	return t.Transport.Address()
}

func (t *transport) Dial(ctx context.Context, address []byte) (sdk.Conn, error) {
	if mode() == rogue.Unreachable {
		return nil, fmt.Errorf("%w: %s", sdk.ErrUnreachable, rogue.Complaint)
	}
	inner, err := t.Transport.Dial(ctx, address)
	return conn{inner, t}, err
}

type conn struct {
	sdk.Conn
	*transport
}

func (c conn) Close() error { return c.Conn.Close() }

func (c conn) Read(ctx context.Context, plan sdk.Plan) error {
	if err := c.Conn.Read(ctx, plan); err != nil {
		return err
	}
	m := mode()
	for ; m == rogue.Pause; m = mode() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(5 * time.Millisecond):
		}
	}

	arena := c.env.Regions[0].Data
	switch m {
	case rogue.Slow:
		time.Sleep(50 * time.Millisecond)
	case rogue.Hang:
		hang()
	case rogue.Scribble:
		scribble(arena, plan)
	case rogue.NotStopped:
		go scribble(arena, plan)
		return sdk.ErrNotStopped
	case rogue.Fail:
		return errors.New(rogue.Complaint)
	case rogue.FlipBit:
		for s := range plan.Segments() {
			c.flip.Do(func() { arena[s.Dst+s.Len/2] ^= 4 })
		}
	case rogue.Nag:
		c.nag.Do(func() { fmt.Fprint(os.Stderr, strings.Repeat(rogue.Complaint+"\n", 100_000)) })
	case rogue.WriteLate:
		time.AfterFunc(100*time.Millisecond, func() { zero(arena, plan) })
	case rogue.Leak:
		c.leak.Do(func() {
			for range 100 {
				_, err := unix.Dup(0)
				must(err)
			}
		})
	case rogue.Panic:
		panic(rogue.Complaint)
	case rogue.Segfault:
		segfault()
	case rogue.Exit:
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
	must(unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
	var byDefault [4]uint64 // a struct sigaction
	if _, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGSEGV), uintptr(unsafe.Pointer(&byDefault)), 0, 8, 0, 0); errno != 0 {
		must(errno)
	}
	page, err := unix.Mmap(-1, 0, 1, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(err)
	page[0] = 1
}
