package rig

import (
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

// Plugin waits until the host's first transport is ready in a process other than the one with
// the pid old, and returns that process. Signals sent through it cannot reach a later owner of
// its pid.
func (h *Host) Plugin(ctx context.Context, old int) (*os.Process, error) {
	for {
		status, err := h.Status(ctx)
		if err != nil {
			return nil, err
		}
		t := status.Transports[0]
		if t.State == "ready" && t.PID != old && procfs.Runs(t.PID) {
			return os.FindProcess(t.PID)
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("the %s plugin is %s (%s): %w", t.Name, t.State, t.Detail, context.Cause(ctx))
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// Freeze sends SIGSTOP and waits until every thread of p has stopped, or p has ended.
func Freeze(p *os.Process) {
	_ = p.Signal(syscall.SIGSTOP) // it may have ended
	for began := time.Now(); !procfs.Frozen(p.Pid) && procfs.Runs(p.Pid) && time.Since(began) < 5*time.Second; {
		time.Sleep(time.Millisecond)
	}
}

// Thaw sends SIGCONT, if p is still there.
func Thaw(p *os.Process) { _ = p.Signal(syscall.SIGCONT) }

// Catch freezes a plugin as soon as progress passes after, or ended is closed. It returns the
// progress that has been made by then: if that is below 1, the plugin is frozen in mid-read and a
// fault is sure to hit that read. Either way the caller must thaw or kill it.
func Catch(plugin *os.Process, after float64, progress func() float64, ended <-chan struct{}) float64 {
	for progress() <= after {
		select {
		case <-ended:
			Freeze(plugin)
			return 1
		default:
			// A whole read may take a millisecond or two, and Go's own sleep is no finer than that.
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 50_000}, nil) // an early wake does no harm
		}
	}
	Freeze(plugin)
	return progress()
}
