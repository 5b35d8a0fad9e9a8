package limit

import (
	"errors"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Send waits for a byte on each stream, and answers it with that stream's share of pieces.
// It consumes pieces.
func Send(streams []*net.TCPConn, pieces [][]byte) error {
	return share(streams, pieces, func(c *net.TCPConn, batches [][][]byte) error {
		if _, err := c.Read(make([]byte, 1)); err != nil {
			return err
		}
		for _, batch := range batches {
			if _, err := (*net.Buffers)(&batch).WriteTo(c); err != nil {
				return err
			}
		}
		return nil
	})
}

// Receive times the other end of Send, whose pieces have the same size and number.
// It consumes pieces.
func Receive(streams []*net.TCPConn, pieces [][]byte) (time.Duration, error) {
	began := time.Now()
	err := share(streams, pieces, func(c *net.TCPConn, batches [][][]byte) error {
		if _, err := c.Write([]byte{0}); err != nil {
			return err
		}
		for _, batch := range batches {
			if err := readAll(c, batch); err != nil {
				return err
			}
		}
		return nil
	})
	return time.Since(began), err
}

func share(streams []*net.TCPConn, pieces [][]byte, move func(*net.TCPConn, [][][]byte) error) error {
	step := perBatch(pieces)
	var running errgroup.Group
	for i, c := range streams {
		mine := pieces[i*len(pieces)/len(streams) : (i+1)*len(pieces)/len(streams)]
		batches := slices.Collect(slices.Chunk(mine, step))
		running.Go(func() error { return move(c, batches) })
	}
	return running.Wait()
}

func readAll(c *net.TCPConn, batch [][]byte) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var failed error
	err = raw.Read(func(fd uintptr) bool {
		for len(batch) > 0 && failed == nil {
			n, err := unix.Readv(int(fd), batch)
			switch {
			case errors.Is(err, unix.EAGAIN):
				return false
			case errors.Is(err, unix.EINTR):
			case err != nil:
				failed = err
			case n == 0:
				failed = io.ErrUnexpectedEOF
			}
			for n > 0 {
				filled := min(n, len(batch[0]))
				if n, batch[0] = n-filled, batch[0][filled:]; len(batch[0]) == 0 {
					batch = batch[1:]
				}
			}
		}
		return true
	})
	return errors.Join(err, failed)
}
