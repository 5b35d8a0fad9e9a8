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

func (d *Driver) Arrived(c *peerlink.Client) {
	d.Step(func(l *ledger.Ledger) {
		d.lastClient++
		c.ID, d.clients[d.lastClient] = d.lastClient, c
		l.ClientArrived(c.ID)
	})
}

func (d *Driver) Request(c *peerlink.Client, m *peerpb.Request) {
	d.Step(func(l *ledger.Ledger) { l.ClientRequest(c.ID, m) })
}

func (d *Driver) Gone(c *peerlink.Client) {
	d.Step(func(l *ledger.Ledger) {
		delete(d.clients, c.ID)
		l.ClientGone(c.ID)
	})
}

func (d *Driver) Reply(id uint64, m *peerpb.Reply) {
	if c := d.clients[id]; c != nil {
		c.Reply(m)
	}
}

func (d *Driver) Dismiss(id uint64) {
	if c := d.clients[id]; c != nil {
		c.Dismiss()
	}
}
