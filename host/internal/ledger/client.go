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

// A client is a consumer's link to us. Leases do not depend on it.
type client struct {
	id    uint64
	heard time.Duration
	used  time.Duration // when it last said more than a heartbeat
	idle  timer

	// From its hello.
	name, incarnation string
	rank              layout.Rank
	heads             layout.Heads // that it reads from us
	settlers          []int        // the ranks of its engine that have shares in our leases
	settles           bool         // it is one of them
}

// ClientArrived takes a consumer's new link. The caller numbers these. Consumers keep idle links
// for ever, so at the limit the least used one makes room. Its owner links again when it needs to.
func (l *Ledger) ClientArrived(id uint64) {
	if len(l.clients) >= MaxPeers {
		l.dismiss(slices.MinFunc(inOrder(l.clients), func(a, b *client) int { return cmp.Compare(a.used, b.used) }))
	}
	c := &client{id: id, heard: l.now, used: l.now}
	c.idle.fire = func() {
		if left := c.heard + l.cfg.Stall - l.now; left > 0 {
			l.set(&c.idle, left)
			return
		}
		l.dismiss(c)
	}
	l.clients[id] = c
	l.set(&c.idle, l.cfg.Stall)
}

// ClientGone takes the end of a consumer's link.
func (l *Ledger) ClientGone(id uint64) {
	if c := l.clients[id]; c != nil {
		l.stop(&c.idle)
		delete(l.clients, id)
	}
}

func (l *Ledger) dismiss(c *client) {
	l.ClientGone(c.id)
	l.world.Dismiss(c.id)
}

// ClientRequest takes a consumer's message.
func (l *Ledger) ClientRequest(id uint64, request *peerpb.Request) {
	c := l.clients[id]
	if c == nil || c.incarnation == "" && request.GetHello() == nil {
		return
	}
	c.heard = l.now
	if renew := request.GetRenew(); renew == nil || len(renew.Refs) > 0 {
		c.used = l.now
	}
	switch m := request.Kind.(type) {
	case *peerpb.Request_Hello:
		l.greet(c, m.Hello)
	case *peerpb.Request_Claim:
		l.onceOffered(c, m.Claim, func() { l.claim(c, m.Claim) })
	case *peerpb.Request_Abandon:
		l.onceOffered(c, m.Abandon.GetClaim(), func() { l.abandon(c, m.Abandon) })
	case *peerpb.Request_Renew:
		l.renew(c, m.Renew)
	case *peerpb.Request_Confirm:
		l.confirm(c, m.Confirm)
	case *peerpb.Request_Check:
		l.check(c, m.Check)
	}
}

// greet answers a hello. It is the consumer that judges whether the caches are compatible, and
// one that finds they are not stays long enough to abandon its shares.
func (l *Ledger) greet(c *client, m *peerpb.Hello) {
	rank := layout.Rank{Index: int(m.GetCache().GetTpRank()), Size: int(m.GetCache().GetTpSize())}
	if m.GetIncarnation() == "" || rank.Index < 0 || rank.Index >= rank.Size || rank.Size > layout.MaxTP {
		l.dismiss(c)
		return
	}
	ours := l.cfg.Cache
	if !layout.Shardable(ours.KVHeads, rank.Size) {
		rank = layout.Rank{Size: 1} // it has another model, and any of its ranks may give up for all
	}
	c.name, c.incarnation, c.rank = cmp.Or(safelog.Text(m.Name), "a consumer"), m.Incarnation, rank
	c.heads = layout.Reads(ours.KVHeads, ours.Rank(), rank)
	c.settlers = layout.Settlers(ours.KVHeads, ours.Rank(), rank.Size)
	c.settles = slices.Contains(c.settlers, rank.Index)
	l.world.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Welcome{Welcome: l.welcome()}})
}

// An early message is a claim or an abandon whose ticket was written ahead of its offer.
type early struct {
	handle   func()
	patience timer
}

// onceOffered calls handle at once or, for a ticket that may be ahead of its offer, when that
// appears or the consumer's wait is over.
func (l *Ledger) onceOffered(c *client, m *peerpb.Claim, handle func()) {
	b, key := &l.leases, m.GetRef().GetKey()
	if !c.settles || m.GetIncarnation() != "" || m.GetWaitNs() <= 0 || b.byKey[key] != nil || b.waiting >= MaxLive {
		handle()
		return
	}
	e := &early{handle: handle}
	e.patience.fire = func() {
		b.waiting--
		if b.early[key] = slices.DeleteFunc(b.early[key], func(o *early) bool { return o == e }); len(b.early[key]) == 0 {
			delete(b.early, key)
		}
		handle()
	}
	b.waiting++
	b.early[key] = append(b.early[key], e)
	l.set(&e.patience, min(time.Duration(m.GetWaitNs()), maxEarlyWait))
}

func (l *Ledger) replayEarly(key string) {
	waiting := l.leases.early[key]
	delete(l.leases.early, key)
	l.leases.waiting -= len(waiting)
	for _, e := range waiting {
		l.stop(&e.patience)
		e.handle()
	}
}

// publish tells every consumer the state of our plugins.
func (l *Ledger) publish() {
	l.offered = &peerpb.Transports{Version: l.newID()}
	for _, p := range l.plugins {
		l.offered.List = append(l.offered.List, &peerpb.Transport{
			Name: p.name, State: p.state, Epoch: p.epoch, Address: p.info.Address, CrashedEpoch: p.crashedEpoch,
		})
	}
	for _, c := range inOrder(l.clients) {
		if c.incarnation != "" {
			l.world.Reply(c.id, &peerpb.Reply{Kind: &peerpb.Reply_Transports{Transports: l.offered}})
		}
	}
}

// A check waits for a plugin to answer a ping, or to die.
type check struct{ client, id, ping uint64 }

// check finds out for a consumer whether a plugin is alive. The consumer's own plugin often
// learns of a death before we do, so what we believe at this moment is no answer.
func (l *Ledger) check(c *client, m *peerpb.Check) {
	for _, p := range l.plugins {
		if p.name == m.Transport && p.epoch == m.Epoch && p.state == ready {
			p.checks = append(p.checks, check{c.id, m.Id, l.ping(p)})
			return
		}
	}
	l.answerCheck(check{client: c.id, id: m.Id})
}

// answerChecks answers those that were waiting for a ping up to seq.
func (l *Ledger) answerChecks(p *plugin, seq uint64) {
	for len(p.checks) > 0 && p.checks[0].ping <= seq {
		l.answerCheck(p.checks[0])
		p.checks = p.checks[1:]
	}
}

func (l *Ledger) answerCheck(c check) {
	l.world.Reply(c.client, &peerpb.Reply{Kind: &peerpb.Reply_Checked{Checked: &peerpb.Checked{Id: c.id, Transports: l.offered}}})
}
