// Package rig runs hosts as child processes and plays their engine, for the tools and tests that
// freeze and kill them.
package rig

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/sidecar/client"
)

// A Host is a running `kvhaul serve`. Close must be called on it in the end, also after it has died.
type Host struct {
	*client.Client
	Process *os.Process
	// Address is its side channel's, and Socket its API's.
	Address, Socket string

	log     string
	exited  chan struct{}
	exitErr error // valid once exited is closed

	events  chan api.Event
	hangUp  context.CancelFunc
	pumping sync.WaitGroup
}

// Start runs program as a host and waits until it is ready. Its config, socket and log go into
// dir under the host's name, and its temporary files into TempDir(dir).
func Start(ctx context.Context, program, dir string, config host.Config) (*Host, error) {
	base := filepath.Join(dir, config.Name)
	config.Socket = base + ".sock"
	if err := errors.Join(writeConfig(base+".yaml", config), os.MkdirAll(TempDir(dir), 0o700)); err != nil {
		return nil, err
	}
	h := &Host{Socket: config.Socket, log: base + ".log", exited: make(chan struct{}), events: make(chan api.Event)}
	cmd := exec.Command(program, "serve", "--config", base+".yaml")
	cmd.Env = append(os.Environ(), "TMPDIR="+TempDir(dir))
	if err := h.spawn(cmd); err != nil {
		return nil, err
	}
	if err := h.connect(ctx); err != nil {
		h.Kill()
		return nil, fmt.Errorf("starting the host %s: %w", config.Name, err)
	}
	life, hangUp := context.WithCancel(context.Background())
	h.hangUp = hangUp
	h.pumping.Go(func() { h.pump(life) })
	return h, nil
}

// NewDir makes a folder for Start, in which sockets' paths stay within the kernel's 108 bytes.
func NewDir(prefix string) (string, error) {
	parent, err := filepath.Abs(os.TempDir())
	if err != nil || len(parent) > 30 {
		parent = "/tmp"
	}
	return os.MkdirTemp(parent, prefix)
}

// TempDir is where the hosts that were started in dir keep their temporary files.
func TempDir(dir string) string { return filepath.Join(dir, "tmp") }

func (h *Host) spawn(cmd *exec.Cmd) error {
	log, err := os.OpenFile(h.log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	// The host misses a Ctrl-C that is meant for us, and dies with us even while it is frozen.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}

	started := make(chan error)
	go func() {
		runtime.LockOSThread() // Pdeathsig follows the thread that forked
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		h.Process = cmd.Process
		started <- err
		if err == nil {
			h.exitErr = cmd.Wait()
			close(h.exited)
		}
	}()
	return <-started
}

func (h *Host) connect(ctx context.Context) error {
	for {
		status, err := client.Status(ctx, h.Socket)
		if err == nil {
			h.Address = status.Address
			h.Client, err = client.Connect(ctx, h.Socket)
			return err
		}
		select {
		case <-h.exited:
			return errors.New(strings.TrimPrefix(h.LastWords(), "kvhaul: "))
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// Endings yields each of the host's events once. It is closed when the host has exited.
func (h *Host) Endings() <-chan api.Event { return h.events }

func (h *Host) pump(ctx context.Context) {
	defer close(h.events)
	var seen uint64
	for {
		events, err := h.Events(ctx, seen, 10*time.Second)
		for _, e := range events {
			select {
			case h.events <- e:
				seen = e.Seq
			case <-ctx.Done():
				return
			}
		}
		if err != nil {
			select {
			case <-h.exited:
				return
			case <-time.After(5 * time.Millisecond):
			}
		}
	}
}

// Exited is closed when the host's process has ended.
func (h *Host) Exited() <-chan struct{} { return h.exited }

// Log returns what the host and any earlier one of its name have printed.
func (h *Host) Log() string {
	text, _ := os.ReadFile(h.log) // a log that is lost is empty
	return string(text)
}

// LastWords returns the host's panic, or else the last line that it printed.
func (h *Host) LastWords() (words string) {
	for line := range strings.Lines(h.Log()) {
		words = strings.TrimSpace(line)
		if strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: ") {
			break
		}
	}
	return words
}

// Kill ends the host with SIGKILL and waits for that.
func (h *Host) Kill() {
	_ = h.Process.Kill() // it may have ended already
	<-h.exited
}

// Stop asks the host to drain and exit, and returns an error unless it exits with 0.
func (h *Host) Stop(ctx context.Context) error {
	_ = h.Process.Signal(syscall.SIGTERM) // if it has ended already, exitErr says how
	select {
	case <-h.exited:
		return h.exitErr
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Close kills the host if it still runs, and unmaps its arena.
func (h *Host) Close() error {
	h.Kill()
	h.hangUp()
	h.pumping.Wait()
	return h.Client.Close()
}
