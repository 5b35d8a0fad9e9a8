// Package procfs says what a process holds and whether it runs, for the checks that nothing is
// left behind.
package procfs

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Usage is what a process holds.
type Usage struct {
	Descriptors int
	// Arenas counts the mapped arenas: its host's, and any of its peers'.
	Arenas int
	// Heap is the resident memory, in bytes, that is neither shared nor a file's.
	Heap int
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

	status, err := os.ReadFile(dir + "/status")
	if err != nil {
		return u, err
	}
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	if _, err := fmt.Sscan(rest, &u.Heap); err != nil {
		return u, fmt.Errorf("process %d has no memory: it has ended", pid)
	}
	u.Heap <<= 10
	return u, nil
}

// Runs reports whether any thread of a process is left. A zombie does not run: in a container
// with no init, nobody ever reaps an orphan.
func Runs(pid int) bool { return strings.Trim(threadStates(pid), "ZX") != "" }

// Frozen reports whether a signal has stopped every thread of a process.
func Frozen(pid int) bool {
	states := threadStates(pid)
	return states != "" && strings.Trim(states, "T") == ""
}

// Children returns the processes that pid has started and not reaped.
func Children(pid int) (children []int) {
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		if _, parent := stat(dir); parent == pid {
			child, _ := strconv.Atoi(filepath.Base(dir))
			children = append(children, child)
		}
	}
	return children
}

// threadStates returns a letter for each thread.
func threadStates(pid int) string {
	var states []byte
	dirs, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid))
	for _, dir := range dirs {
		state, _ := stat(dir)
		states = append(states, state)
	}
	return string(states)
}

// stat returns a task's state and parent. A task that is gone has the state X.
func stat(dir string) (state byte, parent int) {
	text, _ := os.ReadFile(dir + "/stat")
	fields := bytes.Fields(text[bytes.LastIndexByte(text, ')')+1:])
	if len(fields) < 2 {
		return 'X', 0
	}
	parent, _ = strconv.Atoi(string(fields[1]))
	return fields[0][0], parent
}
