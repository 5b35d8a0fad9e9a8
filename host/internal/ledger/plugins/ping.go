package plugins

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/liveness"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	pingsPerStall = 10
	// MaxPingInterval holds however long the stall time is, because pongs also measure the rates of reads.
	MaxPingInterval = 250 * time.Millisecond
)

// PingInterval returns the time between a plugin's heartbeats.
func (s *Set) PingInterval() time.Duration { return min(s.cfg.Stall/pingsPerStall, MaxPingInterval) }

// pings is the state of a plugin's heartbeat.
type pings struct {
	heartbeat      core.Timer
	sent, answered uint64
	lastHeartbeat  uint64 // the last ping that a heartbeat sent, as opposed to AfterPing
	waiters        []pingWaiter

	// Each heartbeat counts on one of these clocks: on owing if a ping is unanswered, and else on answering.
	owing, answering liveness.Beats
	watch            liveness.Watch // on owing
}

type pingWaiter struct {
	ping uint64
	wake func()
}

// WatchConnection returns a watch for one of the plugin's connections. Its time stands still while the
// plugin owes a pong, since we would not hear of the connection's progress then.
func (p *Plugin) WatchConnection() liveness.Watch { return liveness.NewWatch(&p.pings.answering) }

// ForgetSilences gives every plugin its whole patience again.
func (s *Set) ForgetSilences() {
	for _, p := range s.all {
		p.pings.watch.Reset()
	}
}

func (p *Plugin) startPings() {
	p.pings.answered = p.pings.sent
	p.pings.watch.Reset()
	p.set.clock.Set(&p.pings.heartbeat, p.set.PingInterval())
}

func (p *Plugin) ping() (seq uint64) {
	p.pings.sent++
	p.Send(&pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: &pluginpb.Ping{Seq: p.pings.sent}}})
	return p.pings.sent
}

// AfterPing pings the plugin, and calls wake once it has answered, been withdrawn or been replaced.
func (p *Plugin) AfterPing(wake func()) {
	p.pings.waiters = append(p.pings.waiters, pingWaiter{p.ping(), wake})
}

// wakeWaiters ends the waits for the pings up to seq.
func (p *Plugin) wakeWaiters(seq uint64) {
	for waiters := &p.pings.waiters; len(*waiters) > 0 && (*waiters)[0].ping <= seq; *waiters = (*waiters)[1:] {
		(*waiters)[0].wake()
	}
}

// heartbeat fences the plugin if its pong is overdue. If it owes none, it is pinged again, and it is the
// turn of its connections to be checked.
func (p *Plugin) heartbeat() {
	interval := p.set.PingInterval()
	p.set.clock.Set(&p.pings.heartbeat, interval)
	if dismissed := p.dismissIfDone(); dismissed {
		return
	}
	if p.pings.answered < p.pings.sent {
		p.pings.owing.Beat(interval)
		if patience := p.Patience(); p.pings.watch.Overdue(patience - interval/2) { // to the nearest heartbeat
			p.Fence(Fence{Reason: fmt.Sprintf("it answered no ping for %s", patience)})
		}
		return
	}
	p.pings.answering.Beat(interval)
	p.pings.lastHeartbeat = p.ping()
	p.set.consumer.CheckConnections(p)
}

func (p *Plugin) onPong(m *pluginpb.Pong) {
	if m.GetSeq() <= p.pings.answered || m.GetSeq() > p.pings.sent {
		return
	}
	if m.Unhealthy != "" {
		p.onUnhealthy(m.Unhealthy)
		return
	}
	p.pings.answered = m.Seq
	p.pings.watch.Reset()
	if m.Detail != "" {
		p.info.Detail = safelog.Text(m.Detail)
	}
	p.wakeWaiters(m.Seq)
	p.set.consumer.OnPong(p, m, m.Seq == p.pings.lastHeartbeat)
}
