package producer

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// An engine may write a ticket before it makes the offer. A claim or an abandon with such a ticket, which
// has no incarnation, waits here for the offer to appear.

// maxUnattended bounds how long a message waits if nobody needs its answer: an abandon, or a claim whose
// link has ended. Any other claim waits for as long as its consumer has asked.
const maxUnattended = 10 * time.Minute

// maxWait keeps a peer's number from overflowing our clock.
const maxWait = 365 * 24 * time.Hour

// An earlyMessage is a claim or an abandon that arrived before its offer. Each claimant has at most one.
type earlyMessage struct {
	arrival   uint64 // an id, which gives the order among the messages for one key
	link      uint64 // of a claim
	isAbandon bool
	handle    func()
	until     time.Duration // the end of the wait that was asked for
	timeout   core.Timer
}

// A waitingRoom holds up to core.MaxLive early claims, and as many abandons.
type waitingRoom struct {
	clock  *core.Clock
	links  map[uint64]*consumer // the side's
	byKey  map[string]map[claimant]*earlyMessage
	claims int
	total  int
}

// mustWait reports whether a claim's ticket was written ahead of an offer that is not here yet.
func (c *consumer) mustWait(m *peerpb.Claim) bool {
	writtenAhead := m.GetIncarnation() == "" && m.GetLease() == 0
	return c.settles && writtenAhead && m.GetWaitNs() > 0 && !c.side.leases.byKey[m.GetRef().GetKey()].isMeantBy(c, m)
}

// isMeantBy reports whether o, which may be nil, is the offer that a ticket written ahead refers to. An
// offer that has ended counts only if this very claim had a share in it. Otherwise the ticket may be for
// a new offer that is about to use the same key.
func (o *offer) isMeantBy(c *consumer, m *peerpb.Claim) bool {
	return o.live() || o.owned(c, m.GetRef().GetClaim()) != nil
}

// claimWhenOffered answers a claim at once, or else when its offer appears or its wait times out.
func (c *consumer) claimWhenOffered(m *peerpb.Claim) {
	if !c.mustWait(m) {
		c.onClaim(m)
		return
	}
	room, key, from := &c.side.early, m.GetRef().GetKey(), claimant{c.incarnation, m.GetRef().GetClaim()}
	switch earlier := room.byKey[key][from]; {
	case earlier == nil && room.claims >= core.MaxLive:
		c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Claimed{Claimed: &peerpb.Claimed{Claim: from.claim, Verdict: peerpb.Claimed_VERDICT_BUSY}}})
	case earlier != nil && (earlier.isAbandon || earlier.link > c.id): // this claim was overtaken on its way
	default: // a claim is repeated on each new link, and by a pull that is to wait longer than its hold
		room.put(key, from, &earlyMessage{link: c.id, handle: func() { c.onClaim(m) }}, m.WaitNs)
	}
}

// abandonWhenOffered handles an Abandon, which takes the place of its own waiting claim.
//
// If the key's last offer has ended, we cannot tell whether the abandon means that offer or the next one with
// the key, so it does not wait. Ending the wrong offer would fail a request, whereas leaving the right one
// merely keeps its blocks until the lease runs out. The same happens if too many abandons wait.
func (c *consumer) abandonWhenOffered(m *peerpb.Abandon) {
	ref := m.GetClaim().GetRef()
	room, key, from := &c.side.early, ref.GetKey(), claimant{c.incarnation, ref.GetClaim()}
	switch o := c.side.leases.byKey[key]; {
	case !c.mustWait(m.GetClaim()):
		c.onAbandon(m)
	case o != nil || room.total-room.claims >= core.MaxLive:
		room.remove(key, from)
	default:
		room.put(key, from, &earlyMessage{isAbandon: true, handle: func() { c.onAbandon(m) }}, m.Claim.WaitNs)
	}
}

// put adds a message. If it replaces the claimant's earlier one, it keeps that one's place in the order, and
// waits at least as long.
func (room *waitingRoom) put(key string, from claimant, e *earlyMessage, waitNs int64) {
	e.until = room.clock.Now() + min(time.Duration(waitNs), maxWait)
	if earlier := room.remove(key, from); earlier != nil {
		e.arrival, e.until = earlier.arrival, max(e.until, earlier.until)
	} else {
		e.arrival = room.clock.NewID()
	}
	if room.byKey[key] == nil {
		room.byKey[key] = map[claimant]*earlyMessage{}
	}
	room.byKey[key][from] = e
	room.count(e, 1)
	wait := func() { room.clock.Set(&e.timeout, min(e.until-room.clock.Now(), maxUnattended)) }
	e.timeout.Fire = func() {
		if room.links[e.link] != nil && room.clock.Now() < e.until {
			wait()
		} else {
			room.remove(key, from).handle()
		}
	}
	wait()
}

// remove returns the claimant's message without handling it, or nil if it has none.
func (room *waitingRoom) remove(key string, from claimant) *earlyMessage {
	e := room.byKey[key][from]
	if e == nil {
		return nil
	}
	room.clock.Stop(&e.timeout)
	room.count(e, -1)
	if delete(room.byKey[key], from); len(room.byKey[key]) == 0 {
		delete(room.byKey, key)
	}
	return e
}

func (room *waitingRoom) count(e *earlyMessage, change int) {
	if room.total += change; !e.isAbandon {
		room.claims += change
	}
}

// replay handles the messages that were waiting for the offer with this key, in order of arrival.
func (room *waitingRoom) replay(key string) {
	waiting := room.byKey[key]
	if waiting == nil {
		return
	}
	byArrival := func(a, b claimant) int { return cmp.Compare(waiting[a].arrival, waiting[b].arrival) }
	for _, from := range slices.SortedFunc(maps.Keys(waiting), byArrival) {
		room.remove(key, from).handle()
	}
}
