// Package rig is the one launcher of hosts as child processes, for the tools and tests that act as
// their engine, freeze them and kill them. Tests reach it through internal/testing/hosttest.
package rig

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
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

	files   Files
	exited  chan struct{}
	exitErr error // valid once exited is closed

	events   chan api.Event
	stopPump context.CancelFunc
	pumping  sync.WaitGroup
}

// Start is Serve, and then starts to collect the host's events for Endings.
func Start(ctx context.Context, program, dir string, config host.Config) (*Host, error) {
	h, err := Serve(ctx, program, dir, config, nil)
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	h.stopPump = stop
	h.pumping.Go(func() { h.pump(life) })
	return h, nil
}

// Serve runs program as a host, and waits until it is ready. Its files go into dir under the host's
// name. With a valve, its log passes through that.
func Serve(ctx context.Context, program, dir string, config host.Config, valve *Valve) (*Host, error) {
	files, err := NewFiles(dir, config.Name)
	config.Socket = files.Socket
	if err := errors.Join(files.WriteConfig(config), err); err != nil {
		return nil, err
	}
	cmd := files.Command(context.Background(), program, "serve")
	if valve != nil {
		valve.log, cmd.Stderr = files.Log, valve
	}
	h, err := Launch(cmd, files)
	if err != nil {
		return nil, err
	}
	if err := h.Connect(ctx); err != nil {
		h.Kill()
		return nil, fmt.Errorf("starting the host %s: %w", config.Name, err)
	}
	return h, nil
}

// Launch is the first step of Serve, for a caller that needs its own command line or asks for
// events itself. It returns as soon as the process runs; the Client is nil until Connect.
func Launch(cmd *exec.Cmd, files Files) (*Host, error) {
	h := &Host{Socket: files.Socket, files: files, exited: make(chan struct{}), events: make(chan api.Event), stopPump: func() {}}
	log, err := openLog(h.files.Log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	if cmd.Stderr == nil {
		cmd.Stderr = log
	}
	cmd.Stdout = cmd.Stderr
	// Its own process group keeps our Ctrl-C from the host. Pdeathsig kills it when we die, even if it is frozen.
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
	if err := <-started; err != nil {
		return nil, err
	}
	return h, nil
}

// Connect waits until the host is ready, and maps its arena.
func (h *Host) Connect(ctx context.Context) error {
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

// Reconfigure rewrites the config of a host from Serve, and reloads it.
func (h *Host) Reconfigure(ctx context.Context, config host.Config) error {
	config.Socket = h.files.Socket
	if err := h.files.WriteConfig(config); err != nil {
		return err
	}
	_, err := h.Reload(ctx)
	return err
}

// Endings yields each event of a host from Start once. It is closed when the host has exited.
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
	text, _ := os.ReadFile(h.files.Log) // a missing log reads as empty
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
	h.stopPump()
	h.pumping.Wait()
	if h.Client == nil {
		return nil
	}
	return h.Client.Close()
}
