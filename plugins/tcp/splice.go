package tcp

import (
	"os"

	"golang.org/x/sys/unix"
)

const (
	// Lending pages beats copying them for pieces of spliceFrom bytes on average, in a batch of
	// at least leastSplice.
	spliceFrom  = 4096
	leastSplice = 128 << 10

	// maxPipes bounds the answers that are spliced at once, because Linux counts the size of pipes
	// against a quota for each user. Any others are copied.
	maxPipes = 16
)

// A pipe lends pages of the arena to a socket, which then sends them without a copy. They are read
// at some time before the peer has them, and so before it confirms its lease.
type pipe struct{ out, in int }

// pipes has an item for each pipe that is open. If it is nil, none can be.
type pipes chan struct{}

// newPipes returns an error where splicing is not allowed, as under Docker's default seccomp profile.
func newPipes() (pipes, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("pipe2", err)
	}
	defer unix.Close(fds[0])
	defer unix.Close(fds[1])
	if _, err := unix.Vmsplice(fds[1], []unix.Iovec{{Base: new(byte), Len: 1}}, 0); err != nil {
		return nil, os.NewSyscallError("vmsplice", err)
	}
	return make(pipes, maxPipes), nil
}

// open returns nil if there is no pipe to be had now. Each answer has a new one, which costs
// microseconds and leaves nothing of one answer for the next.
func (ps pipes) open() *pipe {
	select {
	case ps <- struct{}{}:
	default:
		return nil
	}
	var fds [2]int
	if unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		<-ps
		return nil
	}
	p := &pipe{out: fds[0], in: fds[1]}
	if _, err := unix.FcntlInt(uintptr(p.in), unix.F_SETPIPE_SZ, batchBytes); err != nil {
		ps.close(p)
		return nil
	}
	return p
}

func (ps pipes) close(p *pipe) {
	if p != nil {
		unix.Close(p.in)
		unix.Close(p.out)
		<-ps
	}
}
