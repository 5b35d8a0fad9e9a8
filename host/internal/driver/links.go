package driver

import (
	"errors"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerlink"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// Outbound links, to producers.

func (d *Driver) Connect(id uint64, address string) {
	if d.closed {
		return
	}
	link, trust := peerlink.NewLink(), d.trust()
	d.links[id] = link
	d.running.Go(func() {
		alive := func() { d.Step(func(l *ledger.Ledger) { l.Consumer.LinkAlive(id) }) }
		err := link.Run(trust, address, alive, func(m *peerpb.Reply) {
			d.Step(func(l *ledger.Ledger) { l.Consumer.LinkReply(id, m) })
		})
		code := core.PeerLost
		if errors.Is(err, peerlink.ErrUnauthorized) {
			code = core.Unauthorized
		} else if gate.Exhausted(err) {
			d.Descriptors.MakeRoom() // the host's pool has nothing to close, but this logs the shortage
		}
		d.Step(func(l *ledger.Ledger) {
			delete(d.links, id)
			l.Consumer.LinkDown(id, code, err.Error())
		})
	})
}

func (d *Driver) Send(id uint64, m *peerpb.Request) {
	if link := d.links[id]; link != nil {
		link.Send(m)
	}
}

func (d *Driver) Disconnect(id uint64) {
	if link := d.links[id]; link != nil {
		delete(d.links, id)
		link.Close()
	}
}

// applyTrust ends the inbound links that the present trust would not have allowed. It also replaces all
// outbound links, so that they use our new secret. A producer would close them when it drops the old one.
func (d *Driver) applyTrust(l *ledger.Ledger) {
	for id, c := range d.consumers {
		if !d.trust().Accepts(c) {
			l.Producer.Disconnected(id)
			c.Close()
		}
	}
	l.Consumer.Relink()
}

// Inbound links, from consumers. The first three methods implement peerlink.Handler, and are
// called without the lock.

func (d *Driver) Connected(c *peerlink.Consumer) {
	d.Step(func(l *ledger.Ledger) {
		if !d.trust().Accepts(c) { // its secret was dropped during the handshake
			c.Close()
			return
		}
		d.lastConsumer++
		c.ID, d.consumers[d.lastConsumer] = d.lastConsumer, c
		l.Producer.Connected(c.ID)
	})
}

func (d *Driver) Request(c *peerlink.Consumer, m *peerpb.Request) {
	d.Step(func(l *ledger.Ledger) { l.Producer.Request(c.ID, m) })
}

func (d *Driver) Disconnected(c *peerlink.Consumer) {
	d.Step(func(l *ledger.Ledger) {
		delete(d.consumers, c.ID)
		l.Producer.Disconnected(c.ID)
	})
}

func (d *Driver) Reply(id uint64, m *peerpb.Reply) {
	if c := d.consumers[id]; c != nil {
		c.Reply(m)
	}
}

func (d *Driver) DisconnectConsumer(id uint64) {
	if c := d.consumers[id]; c != nil {
		c.Close()
	}
}
