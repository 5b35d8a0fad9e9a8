package conformance

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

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
	rig              *rig
	plugin           *launch.Plugin
	log              *safelog.Limiter
	bind, advertise  string
	startTicks       int // in clock ticks since boot
	frozen, attached bool
	mayExit          atomic.Bool
	sessionEnded     chan struct{} // closed when its session has ended
	pending          sync.Map      // requestKey to *reply, until it is answered
}

// A requestKey identifies a command that gets exactly one report.
type requestKey struct {
	kind string
	id   uint64
}

// A reply is the report for one command. It is valid once done is closed.
type reply struct {
	done chan struct{}
	err  *pluginpb.Error
	pong *pluginpb.Pong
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
		if n.bind, n.advertise = r.bind, r.advertise; r.network != nil {
			n.bind, n.advertise = r.network.newHost()
		}
		path := r.Path
		if r.Attach != "" && !r.attached && strings.Contains(m.owner, r.AttachAs) {
			path, r.attached, n.attached = r.Attach, true, true
		}
		starting.Go(func() {
			n.plugin, errs[i] = launch.Start(r.ctx, launch.Spec{
				Path: path, Impostor: r.impostors, Options: options, Env: env, Regions: []*arena.Arena{m.arena},
				BindHost: n.bind, AdvertiseHost: n.advertise, Strict: true, Timeout: r.Timeout, Log: n.log,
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
	counters := map[string]uint64{}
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
			if err := n.judge(k.Pong, counters); err != nil {
				n.rig.abort(err)
			}
		default:
			continue
		}
		waiting, ok := n.pending.LoadAndDelete(q)
		if !ok {
			n.rig.abort(fmt.Errorf("%s answered %s %d twice, or without being asked", n, q.kind, q.id))
			continue
		}
		a := waiting.(*reply)
		a.err, a.pong = failure, report.GetPong()
		close(a.done)
	}
}

// judge holds a pong against the rules, and against the counters of those before.
func (n *node) judge(pong *pluginpb.Pong, counters map[string]uint64) error {
	if pong.Unhealthy != "" && !n.mayExit.Load() {
		return fmt.Errorf("%s asks to be restarted: %s", n, safelog.Text(pong.Unhealthy))
	}
	for name, count := range pong.Counters {
		if count < counters[name] {
			return fmt.Errorf("%s's counter %q fell from %d to %d", n, name, counters[name], count)
		}
		if counters[name] = count; len(counters) > pluginpb.MaxCounters {
			return fmt.Errorf("%s has more than %d counters, such as %q", n, pluginpb.MaxCounters, name)
		}
	}
	return nil
}

func (n *node) sessionFailed(err error) {
	switch {
	case n.mayExit.Load():
	case status.Code(err) == codes.ResourceExhausted: // the plugin then exits, which would hide this
		n.rig.abort(fmt.Errorf("%s sent a report that is too large, where the limit is %s: %s", n, arena.Size(pluginpb.MaxReport), safelog.Text(err.Error())))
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

// startPing sends a ping, for whose answer nobody need wait.
func (n *node) startPing(inspect pluginpb.Ping_Inspect) *reply {
	ping := &pluginpb.Ping{Seq: n.rig.newID(), Inspect: inspect}
	return n.send(requestKey{"ping", ping.Seq}, &pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: ping}})
}

// ping returns once the plugin has taken every earlier command. If mayExit is set, the plugin may
// die instead, and the pong is nil.
func (n *node) ping() *pluginpb.Pong { return n.inspect(pluginpb.Ping_INSPECT_UNSPECIFIED) }

func (n *node) inspect(what pluginpb.Ping_Inspect) *pluginpb.Pong {
	a := n.startPing(what)
	select {
	case <-a.done:
		return a.pong
	case <-n.sessionEnded:
	case <-n.rig.ctx.Done():
	case <-time.After(n.rig.Timeout):
		n.rig.failf("%s did not answer a ping within %s", n, n.rig.Timeout)
	}
	n.rig.must(context.Cause(n.rig.ctx))
	return nil
}

// settleDown returns when the plugin has taken its commands and has nothing more to do, so that each of them has
// reached the backend and is waiting there. Unlike a pause, that gives it its time on a busy machine too. One that
// polls never falls quiet, and gets a second.
func (n *node) settleDown() { n.awaitQuiet(4, 2*time.Millisecond, time.Second) }

// settleBriefly is settleDown for a check of many rounds, of which only most need to hold.
func (n *node) settleBriefly() { n.awaitQuiet(1, 100*time.Microsecond, 20*time.Millisecond) }

func (n *node) awaitQuiet(looks int, apart, limit time.Duration) {
	n.ping()
	for quiet, began := 0, time.Now(); time.Since(began) < limit; n.rig.pause(apart) {
		if quiet++; n.process().hasThread("RD") {
			quiet = 0
		} else if quiet == looks {
			return
		}
	}
}

// sleepWithout reports whether the plugins have all been asleep for so long in all, and done has still not become
// true. The time in which one works or waits for a core does not count, so that tells waiting from slowness.
func sleepWithout(limit time.Duration, done func() bool, nodes ...*node) bool {
	const look, mostPerLook = 5 * time.Millisecond, 50 * time.Millisecond
	r := nodes[0].rig
	for slept, began := time.Duration(0), time.Now(); !done(); {
		if slept > limit || time.Since(began) > r.Timeout {
			return true
		}
		paused := time.Now()
		if r.pause(look); !slices.ContainsFunc(nodes, func(n *node) bool { return n.process().hasThread("RDt") }) {
			slept += min(time.Since(paused), mostPerLook)
		}
	}
	return false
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
	if n.attached {
		n.rig.incompletef("%s was not frozen, since its debugger would take the signal", n)
		return
	}
	n.frozen = true
	n.signal(syscall.SIGSTOP)
	n.rig.eventually(n.rig.Timeout, func() error {
		if n.process().hasThread("RSD") {
			return fmt.Errorf("%s runs on despite SIGSTOP", n)
		}
		return nil
	})
}

func (n *node) thaw() {
	n.frozen = false
	n.signal(syscall.SIGCONT)
}

func (n *node) signal(s syscall.Signal) {
	if !closed(n.plugin.Exited()) && !n.attached {
		_ = syscall.Kill(-n.plugin.PID(), s) // listen reports a plugin that has died
	}
}

func (n *node) process() process { return process(n.plugin.PID()) }
