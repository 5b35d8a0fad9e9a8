package launch

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/attach"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

// An attached process is a plugin that someone else has started. Only the process itself is ever signalled, since
// its group may hold the debugger.
type attached struct {
	pid  int
	done chan struct{}

	mu    sync.Mutex
	pidfd int // -1 once it has ended
}

// attachTo takes the place of spawn for a plugin that waits at a socket. env is added to its own.
func attachTo(ctx context.Context, socket string, env []string, files []*os.File) (*attached, error) {
	pid, err := attach.Connect(ctx, socket, env, files)
	if err != nil {
		return nil, err
	}
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	p := &attached{pid: pid, pidfd: pidfd, done: make(chan struct{})}
	go p.watch()
	return p, nil
}

// watch also looks at /proc, since a dead process does not count as ended until its debugger has taken note of it.
func (p *attached) watch() {
	for procfs.Runs(p.pid) {
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(p.pidfd), Events: unix.POLLIN}}, 50); n > 0 && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	unix.Close(p.pidfd)
	p.pidfd = -1
	close(p.done)
}

func (p *attached) id() int                { return p.pid }
func (p *attached) ended() <-chan struct{} { return p.done }
func (p *attached) exitStatus() string     { return "it has ended, and its own terminal says how" }

func (p *attached) kill() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.pidfd >= 0 {
		_ = unix.PidfdSendSignal(p.pidfd, unix.SIGKILL, nil, 0) // fence finds out whether it worked
	}
}

func (p *attached) fence() error {
	p.kill()
	select {
	case <-p.done:
		return nil
	case <-time.After(FenceTime):
		return ErrUnfenced
	}
}
