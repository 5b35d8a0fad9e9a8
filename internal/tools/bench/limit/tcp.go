package limit

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Send waits for a byte on each stream, and answers it with that stream's share of pieces: with
// vmsplice if splice is set, and otherwise with writev. It consumes pieces.
func Send(streams []*net.TCPConn, pieces [][]byte, splice bool) error {
	return share(streams, pieces, func(c *net.TCPConn, batches [][][]byte) error {
		if _, err := c.Read(make([]byte, 1)); err != nil {
			return err
		}
		if splice {
			return spliceAll(c, batches)
		}
		for _, batch := range batches {
			if _, err := (*net.Buffers)(&batch).WriteTo(c); err != nil {
				return err
			}
		}
		return nil
	})
}

// Dial opens a stream for Send. Within one machine it uses Reno, the cheapest congestion control.
// That works best if set before connecting, which is possible when the address is loopback.
func Dial(ctx context.Context, address string) (net.Conn, error) {
	d := net.Dialer{Control: func(_, to string, raw syscall.RawConn) error {
		if peer, err := netip.ParseAddrPort(to); err != nil || !peer.Addr().IsLoopback() {
			return err
		}
		useReno(raw)
		return nil
	}}
	c, err := d.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	if raw, err := c.(*net.TCPConn).SyscallConn(); err == nil && c.LocalAddr().(*net.TCPAddr).IP.Equal(c.RemoteAddr().(*net.TCPAddr).IP) {
		useReno(raw)
	}
	return c, nil
}

// useReno may fail, as it may in the tcp plugin: a stream works without it.
func useReno(raw syscall.RawConn) {
	_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") })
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
			batch = drop(batch, n)
		}
		return true
	})
	return errors.Join(err, failed)
}

// drop takes n bytes off the front of batch.
func drop(batch [][]byte, n int) [][]byte {
	for n > 0 {
		taken := min(n, len(batch[0]))
		if n, batch[0] = n-taken, batch[0][taken:]; len(batch[0]) == 0 {
			batch = batch[1:]
		}
	}
	return batch
}
