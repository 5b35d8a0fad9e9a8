package conformance

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const loopback = "127.0.0.1"

// A node is one plugin process, with the suite as its host. Its death fails the check unless
// mayExit is set. A report that answers no command always does.
type node struct {
	*memory
	rig          *rig
	plugin       *launch.Plugin
	log          *safelog.Limiter
	startTicks   int // in clock ticks since boot
	mayExit      atomic.Bool
	sessionEnded chan struct{} // closed when its session has ended
	pending      sync.Map      // requestKey to *reply, until it is answered
}

// A requestKey identifies a command that gets exactly one report.
type requestKey struct {
	kind string
	id   uint64
}

// A reply is the report for one command. It is valid once done is closed.
type reply struct {
	done  chan struct{}
	err   *pluginpb.Error
	moved []uint64
}

func (n *node) String() string { return n.owner + "'s plugin" }

// pair starts a reader and a source of the given size, and connects them.
func (r *rig) pair(size int) *conn {
	nodes := r.start(r.sink("the reader", size), r.source("the source", size))
	return nodes[0].dial(nodes[1])
}

// start starts a plugin on each memory, side by side since some take long.
func (r *rig) start(memories ...*memory) []*node {
	nodes, err := r.tryStart(r.Options, memories...)
	r.must(err)
	return nodes
}

func (r *rig) tryStart(options map[string]string, memories ...*memory) ([]*node, error) {
	env := map[string]string{"TMPDIR": r.temp, markVariable: r.mark}
	maps.Copy(env, r.Env)
	nodes, errs := make([]*node, len(memories)), make([]error, len(memories))
	var starting sync.WaitGroup
	for i, m := range memories {
		n := &node{memory: m, rig: r, log: safelog.NewLimiter(r.log.Named(m.owner)), sessionEnded: make(chan struct{})}
		nodes[i] = n
		starting.Go(func() {
			n.plugin, errs[i] = launch.Start(r.ctx, launch.Spec{
				Path: r.Path, Options: options, Env: env, Regions: []*arena.Arena{m.arena},
				BindHost: loopback, AdvertiseHost: loopback, Timeout: r.Timeout, Log: n.log,
			})
		})
	}
	starting.Wait()

	var err error
	for i, n := range nodes {
		if errs[i] != nil {
			err = fmt.Errorf("%s did not start: %w", n, errs[i])
			continue
		}
		n.startTicks = n.process().stat().Born
		r.nodes = append(r.nodes, n)
		go n.listen()
	}
	return nodes, err
}

// listen matches each report with the command that it answers.
func (n *node) listen() {
	defer close(n.sessionEnded)
	for {
		report, err := n.plugin.Recv()
		if err != nil {
			n.sessionFailed(err)
			return
		}
		var q requestKey
		var failure *pluginpb.Error
		switch k := report.Kind.(type) {
		case *pluginpb.Report_Dialed:
			q, failure = requestKey{"dial", k.Dialed.Conn}, k.Dialed.Error
		case *pluginpb.Report_Done:
			q, failure = requestKey{"read", k.Done.Id}, k.Done.Error
		case *pluginpb.Report_Pong:
			q = requestKey{"ping", k.Pong.Seq}
		default:
			continue
		}
		waiting, ok := n.pending.LoadAndDelete(q)
		if !ok {
			n.rig.abort(fmt.Errorf("%s answered %s %d twice, or without being asked", n, q.kind, q.id))
			continue
		}
		a := waiting.(*reply)
		a.err, a.moved = failure, report.GetPong().GetMoved()
		close(a.done)
	}
}

func (n *node) sessionFailed(err error) {
	switch {
	case n.mayExit.Load():
	case n.plugin.Dying():
		_ = n.plugin.Stop() // completes the cause; tearDown reports its error
		n.rig.abort(fmt.Errorf("%s died: %s", n, n.plugin.Cause()))
	default:
		n.rig.abort(fmt.Errorf("%s broke off its session: %s", n, safelog.Text(err.Error())))
	}
}

func (n *node) send(q requestKey, command *pluginpb.Command) *reply {
	a := &reply{done: make(chan struct{})}
	n.pending.Store(q, a)
	n.plugin.Send(command)
	return a
}

// ping returns once the plugin has taken every earlier command, with the connections on which it
// says that bytes have landed. If mayExit is set, the plugin may die instead.
func (n *node) ping() (moved []uint64) {
	seq := n.rig.newID()
	a := n.send(requestKey{"ping", seq}, &pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: &pluginpb.Ping{Seq: seq}}})
	select {
	case <-a.done:
		return a.moved
	case <-n.sessionEnded:
	case <-n.rig.ctx.Done():
	case <-time.After(n.rig.Timeout):
		n.rig.failf("%s did not answer a ping within %s", n, n.rig.Timeout)
	}
	n.rig.must(context.Cause(n.rig.ctx))
	return nil
}

// kill is the host's fence.
func (n *node) kill() {
	n.mayExit.Store(true)
	if err := n.plugin.Stop(); err != nil {
		n.rig.failf("%s: %v", n, err)
	}
}

// freeze stops the plugin, and returns once no thread of it runs.
func (n *node) freeze() {
	n.signal(syscall.SIGSTOP)
	n.rig.eventually(n.rig.Timeout, func() error {
		if n.process().hasThread("RSD") {
			return fmt.Errorf("%s runs on despite SIGSTOP", n)
		}
		return nil
	})
}

func (n *node) thaw() { n.signal(syscall.SIGCONT) }

func (n *node) signal(s syscall.Signal) {
	if !closed(n.plugin.Exited()) {
		_ = syscall.Kill(-n.plugin.PID(), s) // listen reports a plugin that has died
	}
}

func (n *node) process() process { return process(n.plugin.PID()) }
