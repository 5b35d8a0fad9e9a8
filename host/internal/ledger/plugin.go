package ledger

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	starting = peerpb.Transport_STATE_STARTING // pulls wait for it
	ready    = peerpb.Transport_STATE_READY
	down     = peerpb.Transport_STATE_DOWN // its last start failed

	pingsPerStall = 10
)

// PluginInfo describes a plugin that has started.
type PluginInfo struct {
	PID             int
	Version, Detail string
	Address         []byte
}

// A Fence is an order to kill a plugin.
type Fence struct {
	// Deliberate means that one pull or one peer is the reason and the plugin is not to blame.
	// The other reads that depended on it, ours and our peers', are then run again.
	Deliberate bool
	Reason     string
}

// A plugin is one transport, over all its restarts.
type plugin struct {
	index int
	name  string
	state peerpb.Transport_State
	info  PluginInfo
	why   string // it is not ready

	epoch, crashedEpoch uint64
	fence               *Fence // ordered, and not yet known to hold

	conns map[uint64]*conn
	reads map[uint64]*read

	beat           timer
	pinged, ponged uint64
	silent         time.Duration // for how long a ping has gone unanswered
	checks         []check
}

func (l *Ledger) newPlugin(index int, name string) *plugin {
	p := &plugin{index: index, name: name, conns: map[uint64]*conn{}, reads: map[uint64]*read{}}
	p.beat.fire = func() { l.pluginBeat(p) }
	return p
}

func (p *plugin) String() string { return fmt.Sprintf("%s plugin (pid %d)", p.name, p.info.PID) }

// PluginUp takes a plugin's start, and returns its epoch.
func (l *Ledger) PluginUp(transport int, info PluginInfo) (epoch uint64) {
	p := l.plugins[transport]
	p.epoch++
	p.state, p.info, p.why = ready, info, ""
	p.ponged, p.silent = p.pinged, 0
	l.set(&p.beat, l.cfg.Stall/pingsPerStall)
	l.publish()
	l.dispatchAll()
	return p.epoch
}

// PluginFailed takes a start that failed.
func (l *Ledger) PluginFailed(transport int, cause string) {
	p := l.plugins[transport]
	if p.why = cause; p.state != down {
		p.state = down
		l.publish()
		l.dispatchAll()
	}
}

// PluginDown takes the end of a plugin. It can write no more, unless unfenced is set.
// how completes a sentence about the plugin, as in "died: signal SIGKILL".
func (l *Ledger) PluginDown(transport int, how string, unfenced bool) {
	p := l.plugins[transport]
	fence := p.fence
	if p.fence = nil; fence == nil {
		fence = &Fence{}
		l.withdraw(p, *fence, fmt.Sprintf("%s %s", p, how))
	}
	crash := failure{PluginCrashed, p.why}

	for _, r := range inOrder(p.reads) {
		switch {
		case unfenced:
			r.source.pull.unfenced = failf(Unfenced, "%s could not be killed and may still write to the blocks: never reuse them", p)
			l.fail(r.source.pull, crash)
			l.readStopped(r)
		case !l.readStopped(r):
		case r.err != nil:
			l.suspect(r)
		case fence.Deliberate:
			l.route(r.source)
		default:
			l.retry(r.source, p, crash)
		}
	}
	for _, c := range inOrder(p.conns) {
		if !c.open && !fence.Deliberate {
			l.crashedDialing(c, crash)
		}
	}
	clear(p.conns)
}

// fence orders p killed. Its reads stay unfinished until PluginDown says that the fence holds.
func (l *Ledger) fence(p *plugin, f Fence) {
	if p.state == ready {
		p.fence = &f
		l.withdraw(p, f, fmt.Sprintf("%s was killed: %s", p, f.Reason))
		l.world.Fence(p.index, f)
	}
}

// withdraw stops all use of p's present epoch, here and by our consumers.
func (l *Ledger) withdraw(p *plugin, f Fence, why string) {
	p.state, p.why = starting, why
	if !f.Deliberate {
		p.crashedEpoch = p.epoch
	}
	l.stop(&p.beat)
	for _, c := range inOrder(p.conns) {
		c.detach()
	}
	l.publish()
	l.answerChecks(p, p.pinged)
}

func (l *Ledger) command(p *plugin, c *pluginpb.Command) {
	if p.state == ready {
		l.world.Command(p.index, c)
	}
}

func (l *Ledger) ping(p *plugin) (seq uint64) {
	p.pinged++
	l.command(p, &pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: &pluginpb.Ping{Seq: p.pinged}}})
	return p.pinged
}

// pluginBeat watches the plugin and, only while that answers, the peers that it reads from.
func (l *Ledger) pluginBeat(p *plugin) {
	beat := l.cfg.Stall / pingsPerStall
	l.set(&p.beat, beat)
	if p.ponged < p.pinged {
		if p.silent += beat; p.silent >= beat*pingsPerStall {
			l.fence(p, Fence{Reason: fmt.Sprintf("it answered no ping for %s", l.cfg.Stall)})
		}
		return
	}
	l.ping(p)
	for _, c := range inOrder(p.conns) {
		l.watch(c, beat)
	}
}

// PluginReport takes a plugin's message, which is not trusted to make sense.
func (l *Ledger) PluginReport(transport int, epoch uint64, report *pluginpb.Report) {
	p := l.plugins[transport]
	if epoch != p.epoch {
		l.world.Late()
		return
	}
	switch m := report.Kind.(type) {
	case *pluginpb.Report_Dialed:
		l.dialed(p.conns[m.Dialed.GetConn()], m.Dialed.GetError())
	case *pluginpb.Report_Done:
		l.done(p.reads[m.Done.GetId()], m.Done.GetError())
	case *pluginpb.Report_Pong:
		l.pong(p, m.Pong)
	}
}

func (l *Ledger) pong(p *plugin, m *pluginpb.Pong) {
	if m.GetSeq() <= p.ponged || m.GetSeq() > p.pinged {
		return
	}
	p.ponged, p.silent = m.Seq, 0
	if m.Detail != "" {
		p.info.Detail = safelog.Text(m.Detail)
	}
	for _, id := range m.Moved {
		if c := p.conns[id]; c != nil {
			c.quiet = 0
		}
	}
	l.answerChecks(p, m.Seq)
}
