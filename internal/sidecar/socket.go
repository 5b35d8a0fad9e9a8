package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

const (
	// MaxAddress is how many bytes Linux allows in the path that a socket is bound or connected to.
	MaxAddress = 107
	// maxSocketPath leaves room for the arena socket's suffix.
	maxSocketPath = MaxAddress - len(api.ArenaSuffix)
)

// A socketLock reserves a socket's path by locking a file beside it. Binding the socket cannot do
// that, since the socket must not appear until the host is ready.
type socketLock struct{ file *os.File }

// CheckSocket returns why a sidecar could not start on socket now, or nil.
func CheckSocket(socket string) error {
	lock, err := lockSocket(socket)
	if err == nil {
		lock.release()
	}
	return err
}

// lockSocket reserves socket and its arena socket, and removes any that a dead sidecar left behind.
func lockSocket(socket string) (socketLock, error) {
	if len(socket) > maxSocketPath {
		return socketLock{}, &host.ConfigError{Key: "socket", Message: fmt.Sprintf(
			"has %d bytes, and Linux allows %d: choose a shorter path", len(socket), maxSocketPath)}
	}
	if strings.HasPrefix(socket, "@") || strings.ContainsRune(socket, 0) {
		return socketLock{}, &host.ConfigError{Key: "socket", Message: "must be a file's path: any user can reach an abstract socket"}
	}
	file, err := lockFile(socket + ".lock")
	switch {
	case errors.Is(err, unix.EWOULDBLOCK):
		return socketLock{}, fmt.Errorf("the socket %s is in use by another sidecar: stop that one, or choose another path", socket)
	case errors.Is(err, fs.ErrNotExist):
		return socketLock{}, fmt.Errorf("the socket %s cannot be made: create the folder %s first", socket, filepath.Dir(socket))
	case err != nil:
		return socketLock{}, fmt.Errorf("the socket %s cannot be made: %w", socket, err)
	}
	lock := socketLock{file}
	for _, path := range []string{socket, socket + api.ArenaSuffix} {
		if err := removeStaleSocket(path); err != nil {
			lock.release()
			return socketLock{}, err
		}
	}
	return lock, nil
}

func (l socketLock) release() {
	os.Remove(l.file.Name())
	l.file.Close()
}

func lockFile(path string) (*os.File, error) {
	for {
		f, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR|unix.O_NOFOLLOW, 0o600)
		if err != nil {
			return nil, err
		}
		locked, err := f.Stat()
		if err == nil && locked.Size() > 0 {
			err = fmt.Errorf("%s is some other program's file", path)
		}
		if err == nil {
			err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		}
		if err != nil {
			return nil, errors.Join(err, f.Close())
		}
		if named, err := os.Stat(path); err == nil && os.SameFile(locked, named) {
			return f, nil
		}
		f.Close() // its last holder removed it between our open and our lock
	}
}

// removeStaleSocket removes the socket at path if nothing listens on it, and never anything else.
func removeStaleSocket(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("%s exists and is not a socket: move it, or choose another path", path)
	}
	conn, err := net.DialTimeout("unix", path, time.Second)
	if errors.Is(err, unix.ECONNREFUSED) {
		return os.Remove(path)
	}
	if err == nil {
		conn.Close()
	}
	return fmt.Errorf("the socket %s is in use by another program: stop that one, or choose another path", path)
}

// listenPrivately listens on a socket that only its owner can connect to. Closing it removes it.
func listenPrivately(path string) (*net.UnixListener, error) {
	// Linux gives the file the mode that the socket had when it was bound, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		if failed := raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) }); failed != nil {
			return failed
		}
		return err
	}}
	listener, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	return listener.(*net.UnixListener), nil
}
