package launch

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/attach"
)

// Find returns the program of the plugin called name: path if that is given, or else
// kvhaul-plugin-NAME beside the running program or on PATH. A path that is a folder is
// looked in. One that is a socket is where a plugin waits to be attached to.
func Find(name, path string) (string, error) {
	program := "kvhaul-plugin-" + name
	if path != "" {
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			path = filepath.Join(path, program)
		}
		return executable(path)
	}
	beside := "the running program"
	if self, err := os.Executable(); err == nil {
		beside = self
		path = filepath.Join(filepath.Dir(self), program)
		if _, err := os.Stat(path); err == nil {
			return executable(path)
		}
	}
	if path, err := exec.LookPath(program); err == nil {
		return executable(path)
	}
	return "", fmt.Errorf("%s was not found beside %s or on PATH: install it, or set the transport's path", program, beside)
}

func executable(path string) (string, error) {
	_, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return "", fmt.Errorf("%s was not found: correct the transport's path", path)
	case err != nil:
		return "", err
	case unix.Access(path, unix.X_OK) != nil && !attach.IsSocket(path):
		return "", fmt.Errorf("%s is not executable: try chmod +x", path)
	}
	return filepath.Abs(path)
}

// Check returns an error if Start would not find the plugin's program, or would refuse it.
func Check(ctx context.Context, spec Spec) error {
	ctx, cancel := context.WithTimeout(ctx, spec.Timeout)
	defer cancel()
	_, err := locate(ctx, spec)
	return err
}

// locate finds and verifies a plugin's program. A file system that hangs cannot be interrupted,
// so when ctx ends its goroutine is left to finish by itself.
func locate(ctx context.Context, spec Spec) (string, error) {
	var path string
	located := make(chan error, 1)
	go func() {
		var err error
		if path, err = Find(spec.Name, spec.Path); err == nil {
			err = verify(path, spec.SHA256)
		}
		located <- err
	}()
	select {
	case err := <-located:
		return path, err
	case <-ctx.Done():
		return "", fmt.Errorf("its program could not be read within %s: check the file system that holds it", spec.Timeout)
	}
}

// verify checks the program against the operator's SHA-256, if there is one.
func verify(path, want string) error {
	if want == "" {
		return nil
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	h := sha256.New()
	if _, err := io.Copy(h, f); err != nil {
		return err
	}
	if got := hex.EncodeToString(h.Sum(nil)); !strings.EqualFold(got, want) {
		return fmt.Errorf("%s has the sha256 %s, but the config asks for %s", path, got, want)
	}
	return nil
}
