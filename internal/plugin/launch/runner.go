package launch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/attach"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// firstRegionFD is the descriptor under which a plugin inherits region 0.
const firstRegionFD = 3

// A runner owns a plugin's process on go-plugin's behalf. With the library's own runner a plugin
// can panic the host (with odd JSON on standard error, or a certificate in its handshake) or hang
// it (by freezing, or leaving a child that holds a pipe). Through this one the library sees a
// single line that we have checked, and nothing else.
type runner struct {
	path    string
	spec    Spec
	env     []string // what the plugin gets besides our own environment
	dir     string   // where the plugin must put its socket
	output  *output
	process process

	pipes     []*os.File // our ends
	draining  sync.WaitGroup
	handshake string
}

// start launches the program and waits for its handshake.
func (r *runner) start(ctx context.Context) error {
	// We never write to the plugin's standard input. Its EOF tells the plugin that the host has died.
	var theirs []*os.File
	defer func() { closeAll(theirs) }()
	for fd := range 3 {
		ours, their, err := os.Pipe()
		if err != nil {
			return err
		}
		if fd == 0 {
			ours, their = their, ours
		}
		r.pipes, theirs = append(r.pipes, ours), append(theirs, their)
	}
	files := slices.Clone(theirs)
	for _, region := range r.spec.Regions {
		files = append(files, region.File)
	}

	var process process
	var err error
	if attach.IsSocket(r.path) {
		process, err = attachTo(ctx, r.path, r.env, files)
	} else {
		process, err = spawn(r.path, r.environment(), files)
	}
	if errors.Is(err, syscall.ENOEXEC) {
		return fmt.Errorf("%s is not a program for this machine: %w", r.path, syscall.ENOEXEC)
	} else if err != nil {
		return err
	}
	r.process = process

	lines := make(chan string, 1)
	r.draining.Go(func() {
		found := false
		r.output.drain(r.pipes[1], func(line string) bool {
			if found {
				return false
			}
			// A banner that lacks its newline may stand before it.
			if line = handshakeLine.FindString(line); line != "" {
				found = true
				lines <- line
			}
			return found
		})
	})
	r.draining.Go(func() { r.output.drain(r.pipes[2], func(string) bool { return false }) })

	select {
	case line := <-lines:
		return r.accept(line)
	case <-process.ended():
		return errExitedEarly
	case <-ctx.Done():
		return errNoHandshake
	}
}

var (
	errExitedEarly = errors.New("exited before its handshake")
	errNoHandshake = errors.New("gave no handshake")

	handshakeLine = regexp.MustCompile(`\d\|\d+\|(unix|tcp)\|.*$`)
)

// accept checks a handshake: core version|version|network|address|protocol|certificate.
func (r *runner) accept(line string) error {
	f := append(strings.Split(line, "|"), "", "")
	switch {
	case f[1] != strconv.Itoa(int(pluginpb.Handshake.ProtocolVersion)):
		return fmt.Errorf("it speaks plugin protocol version %s and this host speaks version %d: use builds that match",
			f[1], pluginpb.Handshake.ProtocolVersion)
	case f[2] != "unix" || filepath.Dir(f[3]) != r.dir:
		return fmt.Errorf("its handshake names the address %q, not a unix socket in the folder that it was given", f[3])
	case f[4] != "grpc":
		return fmt.Errorf("its handshake names the protocol %q, not grpc", f[4])
	case f[5] != "":
		return errors.New("its handshake holds a certificate, but the host asked for no TLS")
	}
	r.handshake = strings.Join(f[:5], "|") + "\n"
	return nil
}

// prepare takes over what go-plugin has set up for a launch.
func (r *runner) prepare(cmd *exec.Cmd, dir string) {
	r.dir = dir
	for name, value := range r.spec.Env {
		r.env = append(r.env, name+"="+value)
	}
	r.env = append(r.env, cmd.Env...)
}

// environment returns all of a child's, with each name once.
func (r *runner) environment() []string {
	// If the engine is itself a go-plugin plugin, its PLUGIN_ variables are not for ours.
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, SecretVariable+"=") || strings.HasPrefix(entry, "PLUGIN_")
	})
	return (&exec.Cmd{Env: append(inherited, r.env...)}).Environ()
}

// stop fences the process, reads the rest of its output and closes the pipes.
func (r *runner) stop() (err error) {
	if r.process != nil {
		err = r.process.fence()
		// The pipes have ended by now, unless a child has escaped from the group with them.
		late := time.AfterFunc(250*time.Millisecond, func() { closeAll(r.pipes) })
		r.draining.Wait()
		late.Stop()
	}
	closeAll(r.pipes)
	return err
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

// runnerAdapter implements go-plugin's Runner. Its Wait returns as soon as Stop has run and its Kill
// only sends a signal, so a misbehaving plugin cannot hang the library in either.
type runnerAdapter struct {
	*runner
	ctx     context.Context // of the launch
	stopped <-chan struct{}
}

func (v runnerAdapter) Start(context.Context) error   { return v.start(v.ctx) }
func (v runnerAdapter) Stdout() io.ReadCloser         { return io.NopCloser(strings.NewReader(v.handshake)) }
func (runnerAdapter) Stderr() io.ReadCloser           { return io.NopCloser(strings.NewReader("")) }
func (v runnerAdapter) Name() string                  { return v.path }
func (v runnerAdapter) ID() string                    { return v.dir }
func (runnerAdapter) Diagnose(context.Context) string { return "" }

func (v runnerAdapter) Wait(context.Context) error {
	<-v.stopped
	return nil
}

func (v runnerAdapter) Kill(context.Context) error {
	if v.process != nil {
		v.process.kill()
	}
	return nil
}

func (runnerAdapter) PluginToHost(network, address string) (string, string, error) {
	return network, address, nil
}

func (runnerAdapter) HostToPlugin(network, address string) (string, string, error) {
	return network, address, nil
}
