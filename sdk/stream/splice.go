package stream

import (
	"os"

	"golang.org/x/sys/unix"
)

const (
	// Splicing is faster than copying for pieces of at least minSplicePiece bytes on average, in a
	// batch of at least minSpliceBatch.
	minSplicePiece = 4096
	minSpliceBatch = 128 << 10

	// maxPipes bounds the answers that are spliced at once, because Linux counts the size of pipes
	// against a quota for each user. Any others are copied.
	maxPipes = 16
)

// A pipe passes references to the arena's pages to a socket, which sends them without a copy. The
// kernel reads them before the peer has the bytes, and so before the peer confirms its lease.
type pipe struct{ out, in int }

// pipes is a semaphore with an item for each open pipe. It is nil if splicing is off.
// Pipes take at most a sixteenth of the descriptors.
type pipes chan struct{}

// newPipes returns an error where vmsplice is not allowed. Podman's default seccomp profile denies
// it with EPERM, and Docker's allows it.
func newPipes(descriptors int) (pipes, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("pipe2", err)
	}
	defer unix.Close(fds[0])
	defer unix.Close(fds[1])
	if _, err := unix.Vmsplice(fds[1], []unix.Iovec{{Base: new(byte), Len: 1}}, 0); err != nil {
		return nil, os.NewSyscallError("vmsplice", err)
	}
	return make(pipes, min(maxPipes, descriptors/32)), nil
}

// open returns nil if no pipe is available now. Each answer gets a new one, which costs
// microseconds and ensures that no bytes of one answer are left over for the next.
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
