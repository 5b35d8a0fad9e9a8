package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// maxEarlyWait bounds how long a consumer can have us wait for an offer.
const maxEarlyWait = 10 * time.Minute

// A consumer is the producer's state for one inbound link. Leases outlive the link.
type consumer struct {
	id        uint64
	lastHeard time.Duration
	lastUsed  time.Duration // the last message other than a heartbeat
	idle      timer

	// From its hello.
	name, incarnation string
	rank              layout.Rank
	heads             layout.Heads // that it reads from us
	settlers          []int        // the ranks of its engine that have shares in our leases
	settles           bool         // it is one of them
}

// ConsumerConnected handles a new inbound link, whose id the caller chooses. Consumers never close
// idle links, so at MaxPeers the least recently used is closed. Its consumer reconnects on demand.
func (l *Ledger) ConsumerConnected(id uint64) {
	if len(l.consumers) >= MaxPeers {
		byLastUse := func(a, b *consumer) int { return cmp.Compare(a.lastUsed, b.lastUsed) }
		l.disconnectConsumer(slices.MinFunc(sortedByKey(l.consumers), byLastUse))
	}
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
	c.lastHeard = l.now
	if renew := request.GetRenew(); renew == nil || len(renew.Refs) > 0 {
		c.lastUsed = l.now
	}
	switch m := request.Kind.(type) {
	case *peerpb.Request_Hello:
		l.onHello(c, m.Hello)
	case *peerpb.Request_Claim:
		l.whenOffered(c, m.Claim, func() { l.onClaim(c, m.Claim) })
	case *peerpb.Request_Abandon:
		l.whenOffered(c, m.Abandon.GetClaim(), func() { l.onAbandon(c, m.Abandon) })
	case *peerpb.Request_Renew:
		l.onRenew(c, m.Renew)
	case *peerpb.Request_Confirm:
		l.onConfirm(c, m.Confirm)
	case *peerpb.Request_Check:
		l.onCheck(c, m.Check)
	}
}

// onHello welcomes a consumer even if the caches are incompatible. The consumer checks that, and
// then still needs the link to abandon its shares.
func (l *Ledger) onHello(c *consumer, m *peerpb.Hello) {
	rank := layout.Rank{Index: int(m.GetCache().GetTpRank()), Size: int(m.GetCache().GetTpSize())}
	if m.GetIncarnation() == "" || rank.Index < 0 || rank.Index >= rank.Size || rank.Size > layout.MaxTP {
		l.disconnectConsumer(c)
		return
	}
	ours := l.cfg.Cache
	if !layout.Shardable(ours.KVHeads, rank.Size) {
		rank = layout.Rank{Size: 1} // it has another model, so let any one of its ranks abandon the whole lease
	}
	c.name, c.incarnation, c.rank = cmp.Or(safelog.Text(m.Name), "a consumer"), m.Incarnation, rank
	c.heads = layout.Reads(ours.KVHeads, ours.Rank(), rank)
	c.settlers = layout.Settlers(ours.KVHeads, ours.Rank(), rank.Size)
	c.settles = slices.Contains(c.settlers, rank.Index)
	l.io.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Welcome{Welcome: l.welcome()}})
}

// An earlyMessage is a claim or an abandon that arrived before its offer.
type earlyMessage struct {
	handle  func()
	timeout timer
}

// whenOffered calls handle at once, unless the ticket was written ahead of an offer that is not here
// yet. Then it calls handle when the offer appears or the consumer's wait times out.
func (l *Ledger) whenOffered(c *consumer, m *peerpb.Claim, handle func()) {
	leases, key := &l.leases, m.GetRef().GetKey()
	if !c.settles || m.GetIncarnation() != "" || m.GetWaitNs() <= 0 || leases.byKey[key] != nil || leases.waiting >= MaxLive {
		handle()
		return
	}
	e := &earlyMessage{handle: handle}
	e.timeout.fire = func() {
		leases.waiting--
		if leases.early[key] = slices.DeleteFunc(leases.early[key], func(o *earlyMessage) bool { return o == e }); len(leases.early[key]) == 0 {
			delete(leases.early, key)
		}
		handle()
	}
	leases.waiting++
	leases.early[key] = append(leases.early[key], e)
	l.setTimer(&e.timeout, min(time.Duration(m.GetWaitNs()), maxEarlyWait))
}

func (l *Ledger) replayEarly(key string) {
	waiting := l.leases.early[key]
	delete(l.leases.early, key)
	l.leases.waiting -= len(waiting)
	for _, e := range waiting {
		l.stopTimer(&e.timeout)
		e.handle()
	}
}

// announceTransports sends every consumer the state of our plugins.
func (l *Ledger) announceTransports() {
	l.announced = &peerpb.Transports{Version: l.newID()}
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
