package driver

import (
	"errors"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/peerlink"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// Outbound links, to producers.

func (d *Driver) Connect(id uint64, address string) {
	if d.closed {
		return
	}
	link := peerlink.NewLink()
	d.links[id] = link
	d.running.Go(func() {
		err := link.Run(d.cfg.Trust, address, func(m *peerpb.Reply) {
			d.Step(func(l *ledger.Ledger) { l.LinkReply(id, m) })
		})
		code := ledger.PeerLost
		if errors.Is(err, peerlink.ErrUnauthorized) {
			code = ledger.Unauthorized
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

// Inbound links, from consumers. The first three methods implement peerlink.Handler, and are
// called without the lock.

func (d *Driver) Connected(c *peerlink.Consumer) {
	d.Step(func(l *ledger.Ledger) {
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
