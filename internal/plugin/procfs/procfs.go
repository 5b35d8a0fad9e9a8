// Package procfs says what a process holds and whether it runs, for the fence and for the leak
// checks. It builds on github.com/prometheus/procfs, and treats a process that exits while it is
// being read as gone, not as an error.
package procfs

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

// Usage is what a process holds.
type Usage struct {
	Descriptors int
	// Arenas counts the mapped arenas: its host's, and any of its peers'.
	Arenas int
}

// UsageOf returns what a process holds now. It fails if the process has ended.
func UsageOf(pid int) (u Usage, err error) {
	if u.Descriptors, err = read(pid, procfs.Proc.FileDescriptorsLen); err != nil {
		return u, err
	}
	maps, err := Maps(pid)
	if err == nil && len(maps) == 0 {
		err = fmt.Errorf("process %d has no memory: it has ended", pid)
	}
	for _, m := range maps {
		// The kernel may list one mapping in several pieces. Only the first has offset 0.
		if strings.Contains(m.Pathname, "memfd:kvhaul-arena") && m.Offset == 0 {
			u.Arenas++
		}
	}
	return u, err
}

// Maps returns a process's memory mappings.
func Maps(pid int) ([]*procfs.ProcMap, error) { return read(pid, procfs.Proc.ProcMaps) }

// Status returns /proc/PID/status, which is zero for a process that is gone.
func Status(pid int) procfs.ProcStatus {
	status, _ := read(pid, procfs.Proc.NewStatus)
	return status
}

// HasVariable reports whether a process started with entry, which is NAME=VALUE, in its environment.
func HasVariable(pid int, entry string) bool {
	environment, _ := read(pid, procfs.Proc.Environ)
	return slices.Contains(environment, entry)
}

func read[T any](pid int, file func(procfs.Proc) (T, error)) (value T, err error) {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return value, err
	}
	return file(p)
}

// Runs reports whether any thread of a process is left. A zombie does not run: in a container
// with no init, nobody ever reaps an orphan.
func Runs(pid int) bool { return strings.Trim(Threads(pid), "ZX") != "" }

// Frozen reports whether a signal has stopped every thread of a process.
func Frozen(pid int) bool {
	states := Threads(pid)
	return states != "" && strings.Trim(states, "T") == ""
}

// GroupRuns is Runs for any process of a group.
func GroupRuns(pgid int) bool {
	if errors.Is(syscall.Kill(-pgid, 0), syscall.ESRCH) {
		return false
	}
	pids := Processes()
	return len(pids) == 0 || // without /proc, only the signal's answer counts
		slices.ContainsFunc(pids, func(pid int) bool { return groupOf(pid) == pgid && Runs(pid) })
}

// groupOf tries getpgid first: the fence asks about every process of the machine, and one system
// call is much cheaper than parsing a file. A security module may refuse that call.
func groupOf(pid int) int {
	if group, err := syscall.Getpgid(pid); err == nil {
		return group
	}
	return StatOf(pid).Group
}

// Processes lists every process, or none if /proc cannot be read.
func Processes() (pids []int) {
	all, _ := procfs.AllProcs()
	for _, p := range all {
		pids = append(pids, p.PID)
	}
	return pids
}

// Children returns the processes that pid has started and not reaped.
func Children(pid int) []int {
	return slices.DeleteFunc(Processes(), func(other int) bool { return StatOf(other).Parent != pid })
}

// Threads returns the state of each of a process's threads, as a letter.
func Threads(pid int) string {
	var states []byte
	threads, _ := procfs.AllThreads(pid)
	for _, thread := range threads {
		states = append(states, newStat(thread.Stat()).State)
	}
	return string(states)
}

// Stat is part of /proc/PID/stat. A process that is gone has the state X.
type Stat struct {
	Name          string
	State         byte
	Parent, Group int
	CPU           time.Duration // in user and kernel mode
	Born          int           // in ticks since boot
}

// StatOf returns a process's Stat.
func StatOf(pid int) Stat { return newStat(read(pid, procfs.Proc.Stat)) }

func newStat(s procfs.ProcStat, err error) Stat {
	if err != nil {
		return Stat{State: 'X'}
	}
	return Stat{
		Name: s.Comm, State: s.State[0], Parent: s.PPID, Group: s.PGRP,
		CPU: time.Duration(s.CPUTime() * float64(time.Second)), Born: int(s.Starttime),
	}
}
