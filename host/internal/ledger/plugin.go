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

	pingsPerStall   = 10
	maxPingInterval = 250 * time.Millisecond // pongs also measure rates, however long the stall time is
)

// PluginInfo describes a plugin that has started.
type PluginInfo struct {
	PID             int
	Version, Detail string
	Address         []byte
}

// A Fence is an order to kill a plugin.
type Fence struct {
	// Deliberate means that the plugin has not crashed: it is killed, say, to stop one read. The other
	// reads that depended on it, ours and our peers', are then run again.
	Deliberate bool
	// Unwell goes with Deliberate, for a plugin that runs but does not work. See health.go.
	Unwell bool
	Reason string
}

// A plugin is one Slot.
type plugin struct {
	slot  int
	name  string
	state peerpb.Transport_State
	info  PluginInfo
	why   string // why it is not ready

	*lineage
	epoch    uint64
	fence    *Fence      // ordered, and not yet followed by PluginDown
	retiring *retirement // set once it has been replaced

	conns map[uint64]*conn
	reads map[uint64]*read

	heartbeat      timer
	pinged, ponged uint64
	pingWait       time.Duration // for how long a ping has gone unanswered
	checks         []pendingCheck
	heartbeatPing  uint64 // the last ping that was not for a check

	counts bool // its pongs say how far reads have come
	load   load
}

func (p *plugin) String() string { return fmt.Sprintf("%s plugin (pid %d)", p.name, p.info.PID) }

// PluginUp handles a plugin's start, and returns its epoch. Like the other inputs about a plugin, it
// ignores one that has been released.
func (l *Ledger) PluginUp(slot int, info PluginInfo) (epoch uint64) {
	p := l.slots[slot]
	if p == nil {
		return 0
	}
	p.lastEpoch++
	p.epoch = p.lastEpoch
	p.state, p.info, p.why = ready, info, ""
	p.ponged, p.pingWait = p.pinged, 0
	p.counts, p.load, p.complaints = false, load{}, nil
	l.setTimer(&p.heartbeat, l.pingInterval())
	l.announceTransports()
	l.rerouteAll()
	return p.epoch
}

// PluginFailed handles a start that failed.
func (l *Ledger) PluginFailed(slot int, cause string) {
	p := l.slots[slot]
	if p == nil {
		return
	}
	if p.why = cause; p.state != down {
		p.state = down
		l.announceTransports()
		l.rerouteAll()
	}
}

// PluginDown handles the end of a plugin. It can no longer write, unless unfenced is set. how
// completes a sentence about the plugin, as in "died: signal SIGKILL". It reports whether that was a
// crash, which a deliberate fence and the end of a retiring plugin are not.
func (l *Ledger) PluginDown(slot int, how string, unfenced bool) (crashed bool) {
	p := l.slots[slot]
	if p == nil {
		return false
	}
	fence := p.fence
	if p.fence = nil; fence == nil {
		fence = &Fence{}
		l.takeOutOfService(p, *fence, fmt.Sprintf("%s %s", p, how))
	}
	crash := failure{PluginCrashed, p.why}
	crashed = !fence.Deliberate && p.retiring == nil

	for _, r := range sortedByKey(p.reads) {
		switch {
		case unfenced:
			r.source.pull.unfenced = failf(Unfenced, "%s could not be killed and may still write to the blocks: never reuse them", p)
			l.fail(r.source.pull, crash)
			l.finishRead(r)
		case !l.finishRead(r):
		case r.err != nil:
			l.diagnose(r)
		case !crashed:
			if fence.Unwell {
				r.source.failedOn = p
			}
			l.routeSource(r.source)
		default:
			l.retry(r.source, p, crash)
		}
	}
	for _, c := range sortedByKey(p.conns) {
		if !c.open && crashed {
			l.crashedWhileDialing(c, crash)
		}
	}
	if clear(p.conns); p.retiring != nil {
		l.Dismiss(slot)
	}
	return crashed
}

// fence orders p killed. Its reads count as running until PluginDown.
func (l *Ledger) fence(p *plugin, f Fence) {
	if p.state == ready {
		p.fence = &f
		l.takeOutOfService(p, f, fmt.Sprintf("%s was killed: %s", p, f.Reason))
		l.io.Fence(p.slot, f)
	}
}

// takeOutOfService stops all use of p's present epoch, here and by our consumers.
func (l *Ledger) takeOutOfService(p *plugin, f Fence, why string) {
	p.state, p.why = starting, why
	if !f.Deliberate && p.retiring == nil {
		p.crashedEpoch = p.epoch
	}
	l.stopTimer(&p.heartbeat)
	for _, c := range sortedByKey(p.conns) {
		c.unroute()
	}
	l.announceTransports()
	l.answerChecks(p, p.pinged)
}

func (l *Ledger) command(p *plugin, c *pluginpb.Command) {
	if p.state == ready {
		l.io.Command(p.slot, c)
	}
}

func (l *Ledger) ping(p *plugin) (seq uint64) {
	p.pinged++
	l.command(p, &pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: &pluginpb.Ping{Seq: p.pinged}}})
	return p.pinged
}

func (l *Ledger) pingInterval() time.Duration { return min(l.cfg.Stall/pingsPerStall, maxPingInterval) }

// pluginHeartbeat pings the plugin, and fences it if it stays silent. Connections are checked for
// progress only while the plugin answers, so that a frozen plugin is not mistaken for a stalled
// peer.
func (l *Ledger) pluginHeartbeat(p *plugin) {
	interval := l.pingInterval()
	l.setTimer(&p.heartbeat, interval)
	if p.retiring != nil {
		if l.checkRetirement(p); l.slots[p.slot] == nil || p.state != ready {
			return
		}
	}
	if p.ponged < p.pinged {
		patience := l.patience(p.retiring != nil)
		if p.pingWait += interval; p.pingWait > patience-interval/2 {
			l.fence(p, Fence{Reason: fmt.Sprintf("it answered no ping for %s", patience)})
		}
		return
	}
	p.heartbeatPing = l.ping(p)
	for _, c := range sortedByKey(p.conns) {
		l.checkProgress(c, interval)
	}
}

// PluginReport handles a plugin's message, which is not trusted to be valid.
func (l *Ledger) PluginReport(slot int, epoch uint64, report *pluginpb.Report) {
	p := l.slots[slot]
	if p == nil {
		return
	}
	if epoch != p.epoch {
		l.io.LateCompletion()
		return
	}
	switch m := report.Kind.(type) {
	case *pluginpb.Report_Dialed:
		l.onDialed(p.conns[m.Dialed.GetConn()], m.Dialed.GetError())
	case *pluginpb.Report_Done:
		l.onReadDone(p.reads[m.Done.GetId()], m.Done.GetError())
	case *pluginpb.Report_Pong:
		l.onPong(p, m.Pong)
	}
}

func (l *Ledger) onPong(p *plugin, m *pluginpb.Pong) {
	if m.GetSeq() <= p.ponged || m.GetSeq() > p.pinged {
		return
	}
	if m.Unhealthy != "" {
		l.onUnhealthy(p, m.Unhealthy)
		return
	}
	p.ponged, p.pingWait = m.Seq, 0
	if m.Detail != "" {
		p.info.Detail = safelog.Text(m.Detail)
	}
	for _, id := range m.Moved {
		if c := p.conns[id]; c != nil {
			c.silence, c.peer.silence = 0, 0
		}
	}
	l.answerChecks(p, m.Seq)
	if m.Seq == p.heartbeatPing {
		l.onLanded(p, m.Landed)
	}
}
