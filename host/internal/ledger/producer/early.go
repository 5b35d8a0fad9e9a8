package producer

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// An engine may write a ticket before it makes the offer. A claim or an abandon with such a ticket, which
// has no incarnation, waits here for the offer to appear.

// MaxOfferWait bounds how long a consumer can have us wait for an offer.
const MaxOfferWait = 10 * time.Minute

// An earlyMessage is a claim or an abandon that arrived before its offer.
type earlyMessage struct {
	from    claimant
	link    uint64
	handle  func()
	timeout core.Timer
}

// A waitingRoom holds early messages.
type waitingRoom struct {
	clock *core.Clock
	byKey map[string][]*earlyMessage
	count int
}

// whenOffered calls handle at once, unless the ticket was written ahead of an offer that is not here
// yet. Then it calls handle when the offer appears or the consumer's wait times out.
func (c *consumer) whenOffered(m *peerpb.Claim, handle func()) {
	room, key := &c.side.early, m.GetRef().GetKey()
	writtenAhead := m.GetIncarnation() == "" && m.GetLease() == 0
	if !c.settles || !writtenAhead || m.GetWaitNs() <= 0 || c.side.leases.byKey[key].isMeantBy(c, m) || room.count >= core.MaxLive {
		handle()
		return
	}
	e := &earlyMessage{from: claimant{c.incarnation, m.GetRef().GetClaim()}, link: c.id, handle: handle}
	e.timeout.Fire = func() {
		room.drop(key, func(other *earlyMessage) bool { return other == e })
		// A pull that is to wait longer than its hold sends the same claim again. Only the last one is answered.
		if !slices.ContainsFunc(room.byKey[key], func(other *earlyMessage) bool { return other.from == e.from && other.link == e.link }) {
			handle()
		}
	}
	room.count++
	room.byKey[key] = append(room.byKey[key], e)
	room.clock.Set(&e.timeout, min(time.Duration(m.GetWaitNs()), MaxOfferWait))
}

// isMeantBy reports whether o, which may be nil, is the offer that a ticket written ahead refers to. An
// offer that has ended counts only if this very claim had a share in it. Otherwise the ticket may be for
// a new offer that is about to use the same key.
func (o *offer) isMeantBy(c *consumer, m *peerpb.Claim) bool {
	return o.live() || o.owned(c, m.GetRef().GetClaim()) != nil
}

// abandonWhenOffered handles an Abandon. If the key's last offer has ended, we cannot tell whether the
// abandon means that offer or the next one with the key. It then only withdraws its own waiting claim.
// Ending the wrong offer would fail a request, whereas leaving the right one merely keeps its blocks
// until the lease runs out.
func (c *consumer) abandonWhenOffered(m *peerpb.Abandon) {
	ref := m.GetClaim().GetRef()
	if o := c.side.leases.byKey[ref.GetKey()]; o != nil && !o.live() {
		c.side.early.drop(ref.GetKey(), func(e *earlyMessage) bool { return e.from == claimant{c.incarnation, ref.GetClaim()} })
		return
	}
	c.whenOffered(m.GetClaim(), func() { c.onAbandon(m) })
}

// drop removes some of a key's messages without handling them.
func (room *waitingRoom) drop(key string, unwanted func(*earlyMessage) bool) {
	room.byKey[key] = slices.DeleteFunc(room.byKey[key], func(e *earlyMessage) bool {
		if !unwanted(e) {
			return false
		}
		room.clock.Stop(&e.timeout)
		room.count--
		return true
	})
	if len(room.byKey[key]) == 0 {
		delete(room.byKey, key)
	}
}

// replay handles the messages that were waiting for the offer with this key, in order of arrival.
func (room *waitingRoom) replay(key string) {
	waiting := room.byKey[key]
	delete(room.byKey, key)
	room.count -= len(waiting)
	for _, e := range waiting {
		room.clock.Stop(&e.timeout)
		e.handle()
	}
}
