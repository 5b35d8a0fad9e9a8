package launch

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

// FenceTime is how long a killed plugin's processes get to be gone.
const FenceTime = 5 * time.Second

// ErrUnfenced means that a process of the plugin outlived SIGKILL, and may still write.
var ErrUnfenced = errors.New("the plugin still runs " + FenceTime.String() + " after SIGKILL")

// A process is a plugin's: a child, or one that we have attached to.
type process interface {
	id() int
	ended() <-chan struct{}
	kill()
	// fence kills it, and returns nil once nothing of it runs.
	fence() error
	exitStatus() string
}

// A child leads a process group, and dies with us.
type child struct {
	pid    int
	exited chan struct{}      // closed when the leader has been reaped
	status syscall.WaitStatus // valid from then on

	mu     sync.Mutex
	reaped bool // the pid may belong to someone else by now
}

// spawn starts a program with files as its descriptors from 0 on.
func spawn(path string, env []string, files []*os.File) (*child, error) {
	p := &child{exited: make(chan struct{})}
	result := make(chan error)
	go func() {
		// Pdeathsig fires when the thread that forked ends, so this one stays until the child is gone.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		started, err := os.StartProcess(path, []string{path}, &os.ProcAttr{
			Env: env, Files: files,
			// In a group of its own the plugin also misses a Ctrl-C that is meant for the host.
			Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL},
		})
		if err == nil {
			p.pid = started.Pid
		}
		result <- err
		if err == nil {
			p.reap(started)
		}
	}()
	return p, <-result
}

func (p *child) id() int                { return p.pid }
func (p *child) ended() <-chan struct{} { return p.exited }

func (p *child) reap(leader *os.Process) {
	defer close(p.exited)
	// Until the leader is reaped its pid cannot be reused, so this is the last moment at which its
	// group can be killed with no risk of hitting an unrelated process.
	var info unix.Siginfo
	for errors.Is(unix.Waitid(unix.P_PID, p.pid, &info, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	p.kill()
	p.mu.Lock()
	p.reaped = true
	p.mu.Unlock()
	if state, err := leader.Wait(); err == nil { // it fails if the engine reaps every child itself
		p.status = state.Sys().(syscall.WaitStatus)
	}
}

func (p *child) kill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.reaped {
		// fence finds out whether these worked. The second is for a leader that left its group.
		_ = unix.Kill(-p.pid, unix.SIGKILL)
		_ = unix.Kill(p.pid, unix.SIGKILL)
	}
}

// fence kills the group and waits until no process of it runs. It looks once more after its time
// is up, since that may be only because we were paused ourselves.
func (p *child) fence() error {
	p.kill()
	deadline := time.Now().Add(FenceTime)
	select {
	case <-p.exited:
		defer p.reapOrphans()
	case <-time.After(FenceTime):
		if procfs.Runs(p.pid) {
			return ErrUnfenced
		}
	}
	for late := false; procfs.GroupRuns(p.pid); time.Sleep(2 * time.Millisecond) {
		if late {
			return ErrUnfenced
		}
		late = time.Now().After(deadline)
	}
	return nil
}

// reapOrphans is for a host that is a container's first process, and so inherits the group.
func (p *child) reapOrphans() {
	for {
		if pid, _ := unix.Wait4(-p.pid, nil, unix.WNOHANG, nil); pid <= 0 {
			return
		}
	}
}

// exitStatus says how the leader ended.
func (p *child) exitStatus() string {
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
