package ledger

import (
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// MaxOfferWait bounds how long a consumer can have us wait for an offer.
const MaxOfferWait = 10 * time.Minute

// An earlyMessage is a claim or an abandon that arrived before its offer.
type earlyMessage struct {
	from    claimant
	link    uint64
	handle  func()
	timeout timer
}

// whenOffered calls handle at once, unless the ticket was written ahead of an offer that is not here
// yet. Then it calls handle when the offer appears or the consumer's wait times out.
func (l *Ledger) whenOffered(c *consumer, m *peerpb.Claim, handle func()) {
	leases, key := &l.leases, m.GetRef().GetKey()
	if !c.settles || m.GetIncarnation() != "" || m.GetLease() != 0 || m.GetWaitNs() <= 0 || leases.byKey[key].answers(c, m) || leases.waiting >= MaxLive {
		handle()
		return
	}
	e := &earlyMessage{from: claimant{c.incarnation, m.GetRef().GetClaim()}, link: c.id, handle: handle}
	e.timeout.fire = func() {
		l.dropEarly(key, func(other *earlyMessage) bool { return other == e })
		// A pull repeats its hold's claim if it is to wait for longer.
		if !slices.ContainsFunc(leases.early[key], func(other *earlyMessage) bool { return other.from == e.from && other.link == e.link }) {
			handle()
		}
	}
	leases.waiting++
	leases.early[key] = append(leases.early[key], e)
	l.setTimer(&e.timeout, min(time.Duration(m.GetWaitNs()), MaxOfferWait))
}

// answers reports whether o, which may be nil, is the offer that an early ticket means. One that has
// ended is only if this very claim had a share in it: otherwise its key may be about to be used again.
func (o *offer) answers(c *consumer, m *peerpb.Claim) bool {
	return o != nil && (o.request != nil || o.owned(c, m.GetRef().GetClaim()) != nil)
}

// abandonWhenOffered handles an Abandon. While the key's last offer has ended, nobody can tell whether
// it means that one or the next. It then only takes back its claim: to end the wrong offer would fail
// a request, and the right one merely lasts until its lease runs out.
func (l *Ledger) abandonWhenOffered(c *consumer, m *peerpb.Abandon) {
	ref := m.GetClaim().GetRef()
	if o := l.leases.byKey[ref.GetKey()]; o != nil && o.request == nil {
		l.dropEarly(ref.GetKey(), func(e *earlyMessage) bool { return e.from == claimant{c.incarnation, ref.GetClaim()} })
		return
	}
	l.whenOffered(c, m.GetClaim(), func() { l.onAbandon(c, m) })
}

func (l *Ledger) dropEarly(key string, unwanted func(*earlyMessage) bool) {
	leases := &l.leases
	leases.early[key] = slices.DeleteFunc(leases.early[key], func(e *earlyMessage) bool {
		if !unwanted(e) {
			return false
		}
		l.stopTimer(&e.timeout)
		leases.waiting--
		return true
	})
	if len(leases.early[key]) == 0 {
		delete(leases.early, key)
	}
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
