package quota

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// TasksPerProcess is about the most threads that a busy host or plugin has: one for each core that it can keep
// busy, and some that wait in system calls or serve Go's runtime.
func TasksPerProcess() int { return min(runtime.GOMAXPROCS(0), 32) + 12 }

// CheckTasks returns an error unless there is room for the threads of a host and of so many more plugins.
func CheckTasks(plugins int) error {
	root := os.DirFS("/")
	running, _ := number(root, "proc/self/status", "Threads:")
	need := plugins*TasksPerProcess() + max(TasksPerProcess()-running, 0)
	if spare, where := Tasks(); spare < need {
		return fmt.Errorf("the host and its plugins need up to %d more tasks (threads), but %s leaves %d: raise it, or set a lower GOMAXPROCS",
			need, where, spare)
	}
	return nil
}

// Tasks returns how many more threads and processes this process can start, and names what sets that bound.
func Tasks() (spare int, where string) {
	limit := unix.Rlimit{Cur: math.MaxInt}
	if os.Getuid() != 0 { // root is exempt
		_ = unix.Getrlimit(unix.RLIMIT_NPROC, &limit) // a limit that cannot be read counts as none
	}
	return tasks(os.DirFS("/"), os.Getuid(), int(min(limit.Cur, math.MaxInt)))
}

func tasks(root fs.FS, user, userLimit int) (spare int, where string) {
	const plenty = 4096
	// To count one user's tasks is slow, and is needless if all of the machine's would leave plenty.
	spare, where = userLimit-machineTasks(root), "the user's limit (ulimit -u)"
	if spare < plenty {
		spare = userLimit - userTasks(root, user)
	}
	for c := range cgroups(root, "pids") {
		limit, ok := number(root, path.Join(c.dir, "pids.max"), "")
		if used, _ := number(root, path.Join(c.dir, "pids.current"), ""); ok && limit-used < spare {
			spare, where = limit-used, "pids.max of cgroup "+c.name
		}
	}
	return max(spare, 0), where
}

// machineTasks reads the 40 in "0.1 0.2 0.3 1/40 77". It returns 0 if it cannot.
func machineTasks(root fs.FS) int {
	load, _ := fs.ReadFile(root, "proc/loadavg")
	_, rest, _ := strings.Cut(string(load), "/")
	word, _, _ := strings.Cut(rest, " ")
	n, _ := strconv.Atoi(word)
	return n
}

// userTasks counts those that this process can see.
func userTasks(root fs.FS, user int) (n int) {
	files, _ := fs.Glob(root, "proc/[0-9]*/status") // the pattern is valid
	for _, file := range files {
		if uid, ok := number(root, file, "Uid:"); ok && uid == user {
			threads, _ := number(root, file, "Threads:")
			n += threads
		}
	}
	return n
}
