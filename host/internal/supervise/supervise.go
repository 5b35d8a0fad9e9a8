// Package supervise keeps one transport's plugin running: it starts it, passes on what it says,
// fences it when it dies or is told to, and starts it again.
package supervise

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// exitTimeout is how long a plugin gets to clean up when its host closes.
const exitTimeout = time.Second

// A Watcher is told of a plugin's starts, reports and exits. The calls never overlap. Each Up is
// followed by any number of reports and then, unless the supervisor is stopping, by one Down.
type Watcher interface {
	Up(p *launch.Plugin)
	Report(r *pluginpb.Report)
	// Down comes when the plugin can write no more or, with unfenced, when it could not be killed.
	Down(how string, unfenced bool)
	// Failed reports a start that left no plugin running.
	Failed(err error)
}

// A Supervisor owns the processes of one transport.
type Supervisor struct {
	spec    atomic.Pointer[launch.Spec]
	watcher Watcher
	stall   atomic.Int64
	current atomic.Pointer[process]
}

// A process is one run of the plugin.
type process struct {
	*launch.Plugin
	fenced chan bool // requests a fence; true if it is deliberate
}

// New returns a supervisor whose restarts are paced by the host's stall time.
func New(spec launch.Spec, stall time.Duration, w Watcher) *Supervisor {
	s := &Supervisor{watcher: w}
	s.Configure(spec, stall)
	return s
}

// Configure is for later starts. The plugin that runs is left alone.
func (s *Supervisor) Configure(spec launch.Spec, stall time.Duration) {
	s.spec.Store(&spec)
	s.stall.Store(int64(stall))
}

// Fence asks for the plugin that was last reported up to be killed, and returns at once.
// A deliberate fence does not count towards the restart backoff.
func (s *Supervisor) Fence(deliberate bool) {
	select {
	case s.current.Load().fenced <- deliberate:
	default:
	}
}

// Run takes over the result of the plugin's first launch.Start. It keeps the plugin running until
// ctx ends, and never gives up. When it returns no process is left, or its error is launch.ErrUnfenced.
func (s *Supervisor) Run(ctx context.Context, p *launch.Plugin, err error) error {
	for b := (backoff{}); ; p, err = launch.Start(ctx, *s.spec.Load()) {
		var pause time.Duration
		stall := time.Duration(s.stall.Load())
		b.first, b.limit, b.stable = stall/50, stall, 2*stall
		switch {
		case err == nil:
			began := time.Now()
			deliberate, err := s.watch(ctx, &process{Plugin: p, fenced: make(chan bool, 1)})
			if ctx.Err() != nil {
				return err
			}
			if b.ran(time.Since(began)); !deliberate {
				pause = b.next()
			}
		case ctx.Err() == nil:
			s.watcher.Failed(err)
			pause = b.next()
		case errors.Is(err, launch.ErrUnfenced):
			return launch.ErrUnfenced
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return nil
		}
	}
}

// watch passes on a process's reports until it dies, is fenced or ctx ends, and then stops it.
func (s *Supervisor) watch(ctx context.Context, p *process) (deliberate bool, stopErr error) {
	s.current.Store(p)
	s.watcher.Up(p.Plugin)

	var recvErr error
	recvDone := make(chan struct{})
	go func() {
		defer close(recvDone)
		for {
			var r *pluginpb.Report
			if r, recvErr = p.Recv(); recvErr != nil {
				return
			}
			s.watcher.Report(r)
		}
	}()

	var violation string
	select {
	case deliberate = <-p.fenced:
	case <-recvDone:
		// Give a dying plugin a moment to exit, or our SIGKILL would hide the real cause.
		if code := status.Code(recvErr); code == codes.ResourceExhausted || !p.Dying() {
			violation = "it ended its session"
			if !errors.Is(recvErr, io.EOF) {
				violation = "it broke the protocol: " + safelog.Text(status.Convert(recvErr).Message())
			}
		}
	case <-ctx.Done():
		p.Finish()
		select {
		case <-p.Exited():
		case <-time.After(exitTimeout):
		}
	}
	stopErr = p.Stop()
	<-recvDone

	switch {
	case ctx.Err() != nil:
	case violation != "":
		s.watcher.Down("was killed: "+violation, stopErr != nil)
	default:
		s.watcher.Down("died: "+p.Cause(), stopErr != nil)
	}
	return deliberate, stopErr
}
