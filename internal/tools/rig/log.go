package rig

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

func openLog(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// A Valve reads a host's log from a pipe, and can stop reading.
type Valve struct {
	log  string
	shut sync.Mutex
}

// Write adds to the log file, less the zeros that Shut fills the pipe with.
func (v *Valve) Write(p []byte) (int, error) {
	v.shut.Lock()
	defer v.shut.Unlock()
	log, err := openLog(v.log)
	if err != nil {
		return 0, err
	}
	_, err = log.Write(bytes.ReplaceAll(p, []byte{0}, nil))
	return len(p), errors.Join(err, log.Close())
}

// Shut stops reading and fills the pipe, so that the host's next line blocks until open is called.
func (v *Valve) Shut(h *Host) (open func(), err error) {
	pipe, err := unix.Open(fmt.Sprintf("/proc/%d/fd/2", h.Process.Pid), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("opening the host's standard error: %w", err)
	}
	defer unix.Close(pipe)
	v.shut.Lock()
	// The reader takes one more bite before it waits for the lock, so the pipe is filled twice.
	for range 2 {
		time.Sleep(10 * time.Millisecond)
		for err = nil; err == nil; {
			_, err = unix.Write(pipe, make([]byte, 4096))
		}
	}
	return v.shut.Unlock, nil
}
