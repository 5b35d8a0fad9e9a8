package conformance

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

// A process is a process id, looked up in /proc. One that has gone holds nothing.
type process int

func (p process) path(name string) string { return fmt.Sprintf("/proc/%d/%s", p, name) }

func (p process) list(folder string) []string {
	paths, _ := filepath.Glob(p.path(folder + "/*")) // the pattern is well formed
	return paths
}

// table returns the fields of each line of a file that has at least so many.
func table(path string, fields int) (rows [][]string) {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if row := strings.Fields(line); len(row) >= fields {
			rows = append(rows, row)
		}
	}
	return rows
}

func number(s string) int {
	n, _ := strconv.Atoi(s)
	return n
}

func (p process) stat() procfs.Stat { return procfs.StatOf(int(p)) }

// hasThread reports whether a thread is in one of the given states.
func (p process) hasThread(states string) bool {
	return strings.ContainsAny(procfs.Threads(int(p)), states)
}

func (p process) hasVariable(entry string) bool {
	environment, _ := os.ReadFile(p.path("environ"))
	return bytes.Contains(environment, []byte(entry+"\x00"))
}

type usage struct{ descriptors, threads, mappings, memory int }

func (p process) usage() usage {
	u := usage{descriptors: len(p.list("fd")), threads: len(p.list("task"))}
	for _, row := range table(p.path("maps"), 2) {
		if strings.HasSuffix(row[1], "s") {
			u.mappings++
		}
	}
	for _, row := range table(p.path("status"), 2) {
		if row[0] == "RssAnon:" {
			u.memory = number(row[1]) * kib
		}
	}
	return u
}

// These are the columns of a socket's inode in the tables under /proc/net.
const tcpInode, unixInode = 9, 6

func tcpSockets() [][]string {
	return append(table("/proc/net/tcp", tcpInode+1), table("/proc/net/tcp6", tcpInode+1)...)
}

// own returns those rows of a table of sockets that are p's.
func (p process) own(sockets [][]string, inode int) [][]string {
	held := map[string]bool{}
	for _, fd := range p.list("fd") {
		target, _ := os.Readlink(fd)
		held[target] = true
	}
	return slices.DeleteFunc(sockets, func(row []string) bool { return !held["socket:["+row[inode]+"]"] })
}

func listeningPorts(sockets [][]string) (ports []int) {
	const listening = "0A"
	for _, row := range sockets {
		_, hex, _ := strings.Cut(row[1], ":")
		if port, err := strconv.ParseUint(hex, 16, 16); err == nil && row[3] == listening {
			ports = append(ports, int(port))
		}
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

// writtenFiles returns the paths that p has open for writing, has mapped shared, or listens on.
func (p process) writtenFiles() (paths []string) {
	for _, fd := range p.list("fd") {
		if link, err := os.Lstat(fd); err == nil && link.Mode()&0o200 != 0 {
			target, _ := os.Readlink(fd)
			paths = append(paths, target)
		}
	}
	for _, row := range table(p.path("maps"), 6) {
		if row[1] == "rw-s" {
			paths = append(paths, strings.Join(row[5:], " "))
		}
	}
	for _, row := range p.own(table("/proc/net/unix", unixInode+1), unixInode) {
		paths = append(paths, strings.Join(row[unixInode+1:], " "))
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !filepath.IsAbs(path) })
}

// segments names the System V shared memory that p has made since a time. It outlives p.
func (p process) segments(since time.Time) (names []string) {
	for _, row := range table("/proc/sysvipc/shm", 14) {
		if process(number(row[4])) == p && int64(number(row[13])) >= since.Unix() {
			names = append(names, "System V segment "+row[1])
		}
	}
	return names
}

// madeSince reports whether path exists and is known to have been created since a time.
func madeSince(path string, since time.Time) bool {
	var s unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &s)
	return err == nil && s.Mask&unix.STATX_BTIME != 0 && !time.Unix(s.Btime.Sec, int64(s.Btime.Nsec)).Before(since)
}
