// Package arena is the shared memory that holds a KV cache: a memfd that an engine, its host
// and the host's plugins all map.
package arena

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/memory/quota"
)

// An Arena is a memfd, sealed against resizing, and this process's mapping of it.
type Arena struct {
	*Mapping
	File *os.File
	// HugeErr says why the arena is not wholly on huge pages. It is nil when it is.
	HugeErr error
}

// New returns a zeroed arena whose memory is already there, so that running out of it is an
// error now and not a kill later.
func New(size int) (*Arena, error) { return NewLeaving(size, 0) }

// NewLeaving is New for a host, which needs so much more memory beside its arena.
func NewLeaving(size, beside int) (*Arena, error) { return allocate(size, beside, quota.Memory) }

// allocate takes the memory in steps, and looks before each at what is left. An engine's ranks
// start together, and at first each would find room for itself.
func allocate(size, beside int, available func() (int, string)) (*Arena, error) {
	step := max(32<<20, HugePage)
	if err := fits(size, 0, beside, available); err != nil {
		return nil, err
	}
	a, err := NewSparse(size)
	if err != nil {
		return nil, err
	}
	a.HugeErr = nil
	for at := 0; at < size; at += step {
		end := min(at+step, size)
		a.collapse(at, end)
		if err = retry(func() error { return unix.Fallocate(int(a.File.Fd()), 0, int64(at), int64(end-at)) }); err != nil {
			err = fmt.Errorf("allocating an arena of %s: %w", Size(size), err)
		} else {
			err = fits(size, end, beside, available)
		}
		if err != nil {
			return nil, errors.Join(err, a.Close())
		}
	}
	return a, nil
}

// NewSparse returns an arena that takes memory only where it is touched, in small pages.
func NewSparse(size int) (*Arena, error) { return NewNamed("kvhaul-arena", size) }

// NewNamed is NewSparse for memory that holds no cache. The name shows in /proc.
func NewNamed(name string, size int) (*Arena, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("creating the arena's memfd: %w", err)
	}
	a := &Arena{File: os.NewFile(uintptr(fd), name), HugeErr: errors.New("the arena is sparse")}
	if err = a.File.Truncate(int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err == nil {
		a.Mapping, err = Map(a.File, size, true)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("making an arena of %s: %w", Size(size), err), a.File.Close())
	}
	return a, nil
}

// collapse moves part of the arena onto huge pages. Every process that maps it afterwards takes one
// fault for each of those and not hundreds, which is what makes a plugin's restart cheap. Unlike
// MADV_HUGEPAGE, MADV_COLLAPSE works where shared huge pages are set to "never".
func (a *Arena) collapse(at, end int) {
	for ; at+HugePage <= end; at += HugePage {
		page := a.Data[at : at+HugePage]
		page[0] = 0 // the kernel will not collapse a range with nothing in it
		err := unix.Madvise(page, unix.MADV_COLLAPSE)
		for try := 0; try < 3 && errors.Is(err, unix.EAGAIN); try++ {
			err = unix.Madvise(page, unix.MADV_COLLAPSE)
		}
		if err != nil && a.HugeErr == nil {
			a.HugeErr = fmt.Errorf("MADV_COLLAPSE (Linux 6.1 or later) failed after %s: %w", Size(at), err)
		}
		if err != nil && !errors.Is(err, unix.EAGAIN) {
			return
		}
	}
}

// Close unmaps the arena and closes its descriptor. Other processes' mappings live on.
func (a *Arena) Close() error { return errors.Join(a.Unmap(), a.File.Close()) }

func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
