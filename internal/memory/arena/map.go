package arena

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// HugePage is the size of a huge page: what one page of 8-byte table entries maps. That is 2 MiB
// with pages of 4 KiB, and 512 MiB with those of 64 KiB.
var HugePage = os.Getpagesize() * os.Getpagesize() / 8

// A Mapping is an arena as one process sees it.
type Mapping struct {
	Data []byte

	reserved unsafe.Pointer
	length   uintptr
}

// Map maps the first size bytes of f at a multiple of HugePage, without which the kernel cannot
// use huge pages for it.
func Map(f *os.File, size int, writable bool) (*Mapping, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if size <= 0 || int64(size) > info.Size() {
		return nil, fmt.Errorf("cannot map %d bytes of an arena of %d", size, info.Size())
	}

	m := &Mapping{length: uintptr(size + HugePage)}
	m.reserved, err = unix.MmapPtr(-1, 0, nil, m.length, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	prot := unix.PROT_READ
	if writable {
		prot |= unix.PROT_WRITE
	}
	aligned := unsafe.Add(m.reserved, -uintptr(m.reserved)%uintptr(HugePage))
	if _, err := unix.MmapPtr(int(f.Fd()), 0, aligned, uintptr(size), prot, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
		return nil, errors.Join(os.NewSyscallError("mmap", err), m.Unmap())
	}
	m.Data = unsafe.Slice((*byte)(aligned), size)

	// Writing gigabytes to a core file would keep a crashed plugin alive past its fence.
	// This is advice: the mapping works without it.
	_ = unix.Madvise(m.Data, unix.MADV_DONTDUMP)
	return m, nil
}

// Unmap ends the mapping. Touching Data afterwards is a fault.
func (m *Mapping) Unmap() error {
	if m.reserved == nil {
		return nil
	}
	err := unix.MunmapPtr(m.reserved, m.length)
	m.reserved = nil
	return os.NewSyscallError("munmap", err)
}
