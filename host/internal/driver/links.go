package driver

import (
	"errors"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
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
		alive := func() { d.Step(func(l *ledger.Ledger) { l.LinkAlive(id) }) }
		err := link.Run(trust, address, alive, func(m *peerpb.Reply) {
			d.Step(func(l *ledger.Ledger) { l.LinkReply(id, m) })
		})
		code := ledger.PeerLost
		if errors.Is(err, peerlink.ErrUnauthorized) {
			code = ledger.Unauthorized
		} else if gate.Exhausted(err) {
			d.Descriptors.MakeRoom() // it has no idle connections, but says that we ran out
		}
		d.Step(func(l *ledger.Ledger) {
			delete(d.links, id)
			l.LinkDown(id, code, err.Error())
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

// applyTrust ends the links that the present trust would not have allowed. Ours are all made anew, so
// that each producer has seen the secret that we now show before it drops the one that we showed.
func (d *Driver) applyTrust(l *ledger.Ledger) {
	for id, c := range d.consumers {
		if !d.trust().Accepts(c) {
			l.ConsumerDisconnected(id)
			c.Close()
		}
	}
	l.Relink()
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
		l.ConsumerConnected(c.ID)
	})
}

func (d *Driver) Request(c *peerlink.Consumer, m *peerpb.Request) {
	d.Step(func(l *ledger.Ledger) { l.ConsumerRequest(c.ID, m) })
}

func (d *Driver) Disconnected(c *peerlink.Consumer) {
	d.Step(func(l *ledger.Ledger) {
		delete(d.consumers, c.ID)
		l.ConsumerDisconnected(c.ID)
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
