package consumer

import (
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// When a dial or a read fails, the cause may be only that the producer's plugin has just ended. So before
// we act on such a failure, we ask the producer about that plugin.

// A healthCheck is one such question. resolve runs on the answer.
type healthCheck struct {
	request *peerpb.Request
	resolve func()
}

// checkTheirPlugin asks about the plugin at the other end of c, and calls resolve once the peer's
// transports are up to date. If the peer is reset first, resolve is never called. blame says that the
// plugin may be at fault even if it is alive, which we tell the producer once for each connection.
func (c *conn) checkTheirPlugin(blame bool, resolve func()) {
	p, id := c.peer, c.peer.side.clock.NewID()
	request := &peerpb.Request{Kind: &peerpb.Request_Check{Check: &peerpb.Check{
		Id: id, Transport: c.carrier.Name, Epoch: c.theirEpoch, Complaint: blame && !c.complained,
	}}}
	c.complained = c.complained || blame
	p.healthChecks[id] = healthCheck{request, resolve}
	if p.welcomed {
		p.send(request)
	}
}

func (p *peer) resendHealthChecks() {
	for _, check := range core.Sorted(p.healthChecks) {
		p.send(check.request)
	}
}

func (p *peer) onChecked(m *peerpb.Checked) {
	p.updateTransports(m.GetTransports())
	if check, ok := p.healthChecks[m.GetId()]; ok {
		delete(p.healthChecks, m.GetId())
		check.resolve()
	}
}

// transport returns the state of the peer's plugin of that name, or nil.
func (p *peer) transport(name string) *peerpb.Transport {
	for _, t := range p.transports.GetList() {
		if t.GetName() == name {
			return t
		}
	}
	return nil
}

// theirPluginEnded reports whether the plugin at the other end is known to have ended or been replaced.
func (c *conn) theirPluginEnded() bool {
	theirs := c.peer.transport(c.carrier.Name)
	return theirs.GetState() != plugins.Ready || theirs.GetEpoch() != c.theirEpoch
}

// updateTransports records the state of the peer's plugins, unless t is nil or out of date.
func (p *peer) updateTransports(t *peerpb.Transports) {
	if t.GetVersion() <= p.transports.GetVersion() {
		return
	}
	p.transports = t
	for _, ours := range p.side.plugins.InUse() {
		for _, c := range core.Sorted(p.side.carrier(ours).conns) {
			if c.peer == p && !c.obsolete && c.theirPluginEnded() {
				c.obsolete = true
				c.close() // its reads go on, since over shared memory they can still succeed
			}
		}
		// A dial that has failed stays on its route until its check is answered. Now we know the cause: it
		// went to the address of a plugin that had ended.
		if c := p.route(ours).conn; c != nil && c.theirPluginEnded() {
			c.unroute()
		}
	}
	p.rerouteWaiting()
}
