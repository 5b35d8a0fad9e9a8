// Package tempdir makes private temporary folders in which a socket can be bound.
package tempdir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxParent leaves room in a socket's 107 bytes for two folders and a name.
const maxParent = 44

// parents lists where a folder may go. TMPDIR may be too long for a socket, or be removed along with a
// batch job's files. /dev/shm stays writable in a container whose root is not.
func parents(lastResort ...string) []string {
	parents := append([]string{"/tmp", "/dev/shm"}, lastResort...)
	if dir, err := filepath.Abs(os.TempDir()); err == nil && len(dir) <= maxParent && dir != parents[0] {
		return append([]string{dir}, parents...)
	}
	return parents
}

// Make returns a new folder that only this user can enter. The caller removes it.
func Make(prefix string, lastResort ...string) (string, error) {
	var failures []string
	for _, parent := range parents(lastResort...) {
		dir, err := os.MkdirTemp(parent, prefix)
		if err == nil {
			return dir, nil
		}
		failures = append(failures, err.Error())
	}
	return "", fmt.Errorf("no temporary folder can be made (%s): make /tmp or /dev/shm writable, or set TMPDIR to a folder of at most %d bytes",
		strings.Join(failures, "; "), maxParent)
}

const heldPrefix = "kvhaul-launch-"

// A Held folder is locked until it is removed. So one that a killed process left is known, and the
// next process of that user to call Hold removes it.
type Held struct {
	Path string
	// Remove may be called more than once.
	Remove func()
}

// Hold makes a folder as Make does, and locks it. Its Path is short even if lastResort's is not.
func Hold(lastResort ...string) (Held, error) {
	swept.Do(func() { sweep(parents(lastResort...)) })
	for {
		dir, err := Make(heldPrefix, lastResort...)
		if err != nil {
			return Held{}, err
		}
		held, err := lock(dir)
		if errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, fs.ErrNotExist) {
			continue // another process took it for a leftover
		}
		if err != nil {
			os.Remove(dir)
		}
		return held, err
	}
}

// The sweep is not repeated, so that a crowded /tmp does not slow a plugin's restart.
var swept sync.Once

func sweep(parents []string) {
	for _, parent := range parents {
		entries, _ := os.ReadDir(parent) // what cannot be listed is left
		for _, entry := range entries {
			if !strings.HasPrefix(entry.Name(), heldPrefix) {
				continue
			}
			if held, err := lock(filepath.Join(parent, entry.Name())); err == nil {
				held.Remove()
			}
		}
	}
}

// lock fails if dir is in use or is not this user's.
func lock(dir string) (Held, error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return Held{}, err
	}
	if err := lockOpen(f); err != nil {
		f.Close()
		return Held{}, fmt.Errorf("locking %s: %w", dir, err)
	}
	path := dir
	if len(filepath.Dir(dir)) > maxParent {
		path = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), f.Fd())
	}
	return Held{Path: path, Remove: sync.OnceFunc(func() {
		os.RemoveAll(dir)
		f.Close()
	})}, nil
}

func lockOpen(f *os.File) error {
	opened, err := f.Stat()
	if err != nil {
		return err
	}
	if int(opened.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return fs.ErrPermission
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return err
	}
	if named, err := os.Lstat(f.Name()); err != nil || !os.SameFile(opened, named) {
		return fs.ErrNotExist // its last holder removed it between our open and our lock
	}
	return nil
}
