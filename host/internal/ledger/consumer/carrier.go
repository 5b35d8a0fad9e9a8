package consumer

import (
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/overload"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A carrier is one of our plugins, with what we have given its present process to do. The exported methods
// in this file implement plugins.Consumer.
type carrier struct {
	*plugins.Plugin
	conns map[uint64]*conn
	reads map[uint64]*read

	counts bool // its pongs say how far each read has come
	load   overload.Load
}

func (s *Side) carrier(p *plugins.Plugin) *carrier {
	if s.carriers[p.ID] == nil {
		s.carriers[p.ID] = &carrier{Plugin: p, conns: map[uint64]*conn{}, reads: map[uint64]*read{}}
	}
	return s.carriers[p.ID]
}

// Reads counts the reads that p has not finished.
func (s *Side) Reads(p *plugins.Plugin) int { return len(s.carrier(p).reads) }

// PluginsChanged lets every waiting errand choose again.
func (s *Side) PluginsChanged() {
	for _, p := range core.Sorted(s.peers) {
		p.rerouteWaiting()
	}
}

// PluginWithdrawn keeps new errands off p's connections.
func (s *Side) PluginWithdrawn(p *plugins.Plugin) {
	for _, c := range s.carrier(p).conns {
		c.unroute()
	}
}

// PluginEnded ends p's reads. After a crash each costs its errand an attempt. After any other end they
// start over for free.
func (s *Side) PluginEnded(p *plugins.Plugin, end plugins.Ending) {
	k, crash := s.carrier(p), core.Failure{Code: core.PluginCrashed, Cause: end.Cause}
	for _, r := range core.Sorted(k.reads) {
		switch e := r.errand; {
		case end.Unfenced:
			e.owner.fail(crash)
			r.finish(core.Failf(core.Unfenced, "%s could not be killed and may still write to the blocks: never reuse them", p))
		case !r.finish(core.Failure{}):
		case r.stalled:
			e.start()
		case r.err != nil:
			r.diagnose()
		case end.Crashed:
			e.retry(p, crash)
		default:
			if end.Unwell {
				e.failedOn = p
			}
			e.start()
		}
	}
	for _, c := range core.Sorted(k.conns) {
		if !c.open && end.Crashed {
			c.crashedWhileDialing(crash)
		}
	}
	clear(k.conns)
	k.counts, k.load = false, overload.Load{}
}

// PluginReplaced lets p finish its reads, and sends the errands that were queueing for it elsewhere.
func (s *Side) PluginReplaced(p *plugins.Plugin) {
	for _, c := range core.Sorted(s.carrier(p).conns) {
		c.obsolete = true
		c.close()
		c.dequeue()
	}
	for _, peer := range s.peers {
		delete(peer.routes, p.ID)
	}
}

// PluginReleased forgets p.
func (s *Side) PluginReleased(p *plugins.Plugin) { delete(s.carriers, p.ID) }

// OnPong takes note of the payload that has arrived since p's last pong.
func (s *Side) OnPong(p *plugins.Plugin, m *pluginpb.Pong, heartbeat bool) {
	k := s.carrier(p)
	for _, id := range m.Moved {
		if c := k.conns[id]; c != nil {
			c.payloadArrived()
		}
	}
	if !heartbeat {
		return
	}
	for _, landed := range m.Landed {
		if r := k.reads[landed.GetId()]; r != nil {
			r.land(landed.Bytes)
			k.counts = true
		}
	}
	s.shedOverload(k)
}
