package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A consumer is the producer's state for one inbound link. Leases outlive the link.
type consumer struct {
	id        uint64
	lastHeard time.Duration
	lastUsed  time.Duration // the last message other than a heartbeat
	idle      timer
	welcomed  bool // it has shown that it has our welcome
	outdated  bool // the terms in that welcome have changed

	readings   []*peerpb.Reading // its last report
	reportedAt time.Duration
	gaveWay    []uint64 // the last claims that were told to

	// From its hello.
	name, incarnation string
	rank, stage       layout.Rank
	compatible        bool
	overlaps          []layout.Overlap // what it reads from us
	settlers          []int            // the ranks of each of its engine's stages that have shares in our leases
	settles           bool             // it is one of them
}

// ConsumerConnected handles a new inbound link, whose id the caller chooses.
func (l *Ledger) ConsumerConnected(id uint64) {
	l.makeRoomForConsumer()
	c := &consumer{id: id, lastHeard: l.now, lastUsed: l.now}
	c.idle.fire = func() {
		if left := c.lastHeard + l.cfg.Stall - l.now; left > 0 {
			l.setTimer(&c.idle, left)
			return
		}
		l.disconnectConsumer(c)
	}
	l.consumers[id] = c
	l.setTimer(&c.idle, l.cfg.Stall)
}

// ConsumerDisconnected handles the end of an inbound link.
func (l *Ledger) ConsumerDisconnected(id uint64) {
	if c := l.consumers[id]; c != nil {
		l.stopTimer(&c.idle)
		delete(l.consumers, id)
	}
}

func (l *Ledger) disconnectConsumer(c *consumer) {
	l.ConsumerDisconnected(c.id)
	l.io.DisconnectConsumer(c.id)
}

// ConsumerRequest handles a consumer's message.
func (l *Ledger) ConsumerRequest(id uint64, request *peerpb.Request) {
	c := l.consumers[id]
	if c == nil || c.incarnation == "" && request.GetHello() == nil {
		return
	}
	c.lastHeard, c.welcomed = l.now, c.welcomed || request.GetHello() == nil
	if renew := request.GetRenew(); renew == nil || len(renew.Refs) > 0 {
		c.lastUsed = l.now
	}
	switch m := request.Kind.(type) {
	case *peerpb.Request_Hello:
		l.onHello(c, m.Hello)
	case *peerpb.Request_Claim:
		l.whenOffered(c, m.Claim, func() { l.onClaim(c, m.Claim) })
	case *peerpb.Request_Abandon:
		l.abandonWhenOffered(c, m.Abandon)
	case *peerpb.Request_Renew:
		l.onRenew(c, m.Renew)
		l.onReadings(c, m.Renew.GetReadings())
	case *peerpb.Request_Confirm:
		l.onConfirm(c, m.Confirm)
	case *peerpb.Request_Check:
		l.onCheck(c, m.Check)
	}
	if c.outdated && c.welcomed {
		l.disconnectConsumer(c)
	}
}

// onHello welcomes a consumer even if it is incompatible. The consumer finds that too, and then
// still needs the link to abandon its shares.
func (l *Ledger) onHello(c *consumer, m *peerpb.Hello) {
	var ok bool
	if c.rank, c.stage, ok = ranksOf(m.GetCache()); !ok || m.GetIncarnation() == "" {
		l.disconnectConsumer(c)
		return
	}
	ours := l.cfg.Cache
	theirs, err := l.negotiate(m)
	if c.compatible, c.overlaps = err == nil, nil; c.compatible {
		c.overlaps = layout.Overlaps(ours, theirs)
	} else if !layout.Shardable(ours.Groups[0].KVHeads, c.rank.Size) {
		// It has another model, so let any one of its ranks abandon the whole lease.
		c.rank, c.stage = layout.Rank{Size: 1}, layout.Rank{Size: 1}
	}
	c.name, c.incarnation = cmp.Or(safelog.Text(m.Name), "a consumer"), m.Incarnation
	c.settlers = layout.Settlers(ours, c.rank.Size)
	c.settles = slices.Contains(c.settlers, c.rank.Index)
	l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Welcome{Welcome: l.welcome()}})
}

// announceTransports sends every consumer the state of our plugins.
func (l *Ledger) announceTransports() {
	l.announced = &peerpb.Transports{Version: l.newID(), Closing: l.closing}
	for _, p := range l.plugins {
		l.announced.List = append(l.announced.List, &peerpb.Transport{
			Name: p.name, State: p.state, Epoch: p.epoch, Address: p.info.Address, CrashedEpoch: p.crashedEpoch,
		})
	}
	for _, c := range sortedByKey(l.consumers) {
		if c.incarnation != "" {
			l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Transports{Transports: l.announced}})
		}
	}
}

// A pendingCheck is a consumer's health check that waits for the plugin to answer a ping, or to die.
type pendingCheck struct{ consumer, id, ping uint64 }

// onCheck pings the plugin before it answers. The consumer's plugin often notices a death before we
// do, so our present state may be out of date.
func (l *Ledger) onCheck(c *consumer, m *peerpb.Check) {
	for _, p := range l.plugins {
		if p.name == m.Transport && p.epoch == m.Epoch && p.state == ready {
			p.checks = append(p.checks, pendingCheck{c.id, m.Id, l.ping(p)})
			l.onComplaint(p, c, m)
			return
		}
	}
	l.answerCheck(pendingCheck{consumer: c.id, id: m.Id})
}

// answerChecks answers the health checks that were waiting for a ping up to seq.
func (l *Ledger) answerChecks(p *plugin, seq uint64) {
	for len(p.checks) > 0 && p.checks[0].ping <= seq {
		l.answerCheck(p.checks[0])
		p.checks = p.checks[1:]
	}
}

func (l *Ledger) answerCheck(c pendingCheck) {
	l.io.Reply(c.consumer, &peerpb.Reply{Kind: &peerpb.Reply_Checked{Checked: &peerpb.Checked{Id: c.id, Transports: l.announced}}})
}
