package launch

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// FenceTime is how long a killed plugin's processes get to be gone.
const FenceTime = 5 * time.Second

// ErrUnfenced means that a process of the plugin outlived SIGKILL, and may still write.
var ErrUnfenced = errors.New("the plugin still runs " + FenceTime.String() + " after SIGKILL")

// A process is a child that leads a process group, and dies with us.
type process struct {
	pid    int
	exited chan struct{}      // closed when the leader has been reaped
	status syscall.WaitStatus // valid from then on

	mu     sync.Mutex
	reaped bool // the pid may belong to someone else by now
}

// spawn starts a program with files as its descriptors from 0 on.
func spawn(path string, env []string, files []*os.File) (*process, error) {
	p := &process{exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the thread that forked ends, so this one stays until the child is gone.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		child, err := os.StartProcess(path, []string{path}, &os.ProcAttr{
			Env: env, Files: files,
			// In a group of its own the plugin also misses a Ctrl-C that is meant for the host.
			Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL},
		})
		if err == nil {
			p.pid = child.Pid
		}
		started <- err
		if err == nil {
			p.reap(child)
		}
	}()
	return p, <-started
}

func (p *process) reap(child *os.Process) {
	defer close(p.exited)
	// Until the leader is reaped its number cannot be given out again, so this is the last
	// moment at which the rest of its group can be killed with no risk to a stranger.
	var info unix.Siginfo
	for errors.Is(unix.Waitid(unix.P_PID, p.pid, &info, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	p.kill()
	p.mu.Lock()
	p.reaped = true
	p.mu.Unlock()
	if state, err := child.Wait(); err == nil { // it fails if the engine reaps every child itself
		p.status = state.Sys().(syscall.WaitStatus)
	}
}

func (p *process) kill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.reaped {
		// fence finds out whether these worked. The second is for a leader that left its group.
		_ = unix.Kill(-p.pid, unix.SIGKILL)
		_ = unix.Kill(p.pid, unix.SIGKILL)
	}
}

// fence kills the group and waits until no process of it runs.
func (p *process) fence() error {
	p.kill()
	deadline := time.After(FenceTime)
	select {
	case <-p.exited:
	case <-deadline:
		return ErrUnfenced
	}
	for groupRuns(p.pid) {
		select {
		case <-time.After(2 * time.Millisecond):
		case <-deadline:
			return ErrUnfenced
		}
	}
	return nil
}

// groupRuns reports whether any thread of a process group is left, zombies aside: in a
// container with no init, nobody ever reaps a plugin's orphans.
func groupRuns(pgid int) bool {
	if errors.Is(unix.Kill(-pgid, 0), unix.ESRCH) {
		return false
	}
	processes, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range processes {
		if _, group := stat(dir); group != pgid {
			continue
		}
		threads, _ := filepath.Glob(dir + "/task/*")
		for _, dir := range threads {
			if state, _ := stat(dir); state != 'Z' && state != 'X' {
				return true
			}
		}
	}
	return len(processes) == 0 // without /proc, only the signal's answer counts
}

// stat returns a task's state and process group. A task that is gone has the state X.
func stat(dir string) (state byte, pgid int) {
	text, _ := os.ReadFile(dir + "/stat")
	fields := bytes.Fields(text[bytes.LastIndexByte(text, ')')+1:]) // the name before it may hold anything
	if len(fields) < 3 {
		return 'X', 0
	}
	pgid, _ = strconv.Atoi(string(fields[2]))
	return fields[0][0], pgid
}

// ending says how the leader ended.
func (p *process) ending() string {
	select {
	case <-p.exited:
	default:
		return "still running"
	}
	if p.status.Signaled() {
		return "signal " + unix.SignalName(p.status.Signal())
	}
	return fmt.Sprintf("exit status %d", p.status.ExitStatus())
}
