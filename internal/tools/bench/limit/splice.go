package limit

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// CanSplice reports whether this process may call vmsplice.
func CanSplice() bool {
	_, err := unix.Vmsplice(-1, nil, 0)
	return errors.Is(err, unix.EBADF)
}

func spliceAll(c *net.TCPConn, batches [][][]byte) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return err
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	_, _ = unix.FcntlInt(uintptr(pipe[1]), unix.F_SETPIPE_SZ, batchBytes) // a small pipe is only slower

	var vector []unix.Iovec
	for _, batch := range batches {
		for len(batch) > 0 {
			vector = vector[:0]
			for _, piece := range batch {
				vector = append(vector, unix.Iovec{Base: &piece[0], Len: uint64(len(piece))})
			}
			piped, failed := unix.Vmsplice(pipe[1], vector, unix.SPLICE_F_NONBLOCK)
			batch = drop(batch, piped)
			err := raw.Write(func(fd uintptr) bool {
				for piped > 0 && failed == nil {
					switch n, err := unix.Splice(pipe[0], nil, int(fd), nil, piped, 0); {
					case err == nil:
						piped -= int(n)
					case errors.Is(err, unix.EAGAIN):
						return false
					case !errors.Is(err, unix.EINTR):
						failed = err
					}
				}
				return true
			})
			if err := errors.Join(err, failed); err != nil {
				return err
			}
		}
	}
	return nil
}
