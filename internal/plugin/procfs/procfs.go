// Package procfs says what a process holds and whether it runs, for the fence and for the checks
// that nothing is left behind.
package procfs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Usage is what a process holds.
type Usage struct {
	Descriptors int
	// Arenas counts the mapped arenas: its host's, and any of its peers'.
	Arenas int
}

// UsageOf returns what a process holds now.
func UsageOf(pid int) (u Usage, err error) {
	dir := fmt.Sprintf("/proc/%d", pid)
	fds, err := os.ReadDir(dir + "/fd")
	if err != nil {
		return u, err
	}
	u.Descriptors = len(fds)

	maps, err := os.ReadFile(dir + "/maps")
	if err != nil {
		return u, err
	}
	for line := range strings.Lines(string(maps)) {
		// The kernel may list one mapping in several pieces. Only the first has offset 0.
		if strings.Contains(line, "memfd:kvhaul-arena") && strings.Fields(line)[2] == "00000000" {
			u.Arenas++
		}
	}
	if len(maps) == 0 {
		return u, fmt.Errorf("process %d has no memory: it has ended", pid)
	}
	return u, nil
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
		slices.ContainsFunc(pids, func(pid int) bool { return StatOf(pid).Group == pgid && Runs(pid) })
}

// Processes lists every process.
func Processes() []int { return ids("/proc") }

// Children returns the processes that pid has started and not reaped.
func Children(pid int) []int {
	return slices.DeleteFunc(Processes(), func(other int) bool { return StatOf(other).Parent != pid })
}

// Threads returns the state of each of a process's threads, as a letter.
func Threads(pid int) string {
	var states []byte
	dir := fmt.Sprintf("/proc/%d/task", pid)
	for _, thread := range ids(dir) {
		states = append(states, stat(fmt.Sprint(dir, "/", thread)).State)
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
func StatOf(pid int) Stat { return stat(fmt.Sprint("/proc/", pid)) }

func stat(dir string) Stat {
	const tick = 10 * time.Millisecond // on every Linux that Go runs on
	text, _ := os.ReadFile(dir + "/stat")
	open, end := bytes.IndexByte(text, '('), bytes.LastIndexByte(text, ')') // the name may hold anything
	fields := bytes.Fields(text[end+1:])
	if open < 0 || len(fields) < 20 {
		return Stat{State: 'X'}
	}
	number := func(i int) int {
		n, _ := strconv.Atoi(string(fields[i]))
		return n
	}
	return Stat{
		Name: string(text[open+1 : end]), State: fields[0][0], Parent: number(1), Group: number(2),
		CPU: time.Duration(number(11)+number(12)) * tick, Born: number(19),
	}
}

// ids returns the numbered entries of a folder, which has none if it cannot be read.
func ids(dir string) (ids []int) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if id, err := strconv.Atoi(e.Name()); err == nil {
			ids = append(ids, id)
		}
	}
	return ids
}
