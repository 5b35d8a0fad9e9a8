package ledger

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// This file says what requests are doing, and where their time went. It decides nothing.

// A Request is one that has not ended. host.Request documents its fields.
type Request struct {
	ID, Op, Phase     string
	Age               time.Duration
	Peers             []string
	Transport         string
	Bytes, TotalBytes int
}

var phaseNames = [...]string{
	claiming: "claiming", granted: "held", waiting: "waiting", reading: "reading", diagnosing: "diagnosing",
	copied: "confirming", checksumming: "checksumming", confirming: "confirming", settled: "held",
}

// Requests lists the requests that have not ended, of all callers.
func (l *Ledger) Requests() (all []Request) {
	live := slices.Clone(l.evicted) // their engine may have gone, and they can still write
	for _, a := range l.accounts() {
		live = append(live, slices.DeleteFunc(sortedByKey(a.ids), func(r *request) bool { return r.ended || r.evicted })...)
	}
	for _, r := range live {
		var out Request
		if r.offer != nil {
			out = r.offer.describe()
		} else {
			out = r.pull.describe()
		}
		out.ID, out.Age = r.id, l.now-r.began
		all = append(all, out)
	}
	return all
}

func (o *offer) describe() Request {
	r := Request{Op: "offer", Phase: "offered", Bytes: o.served}
	for _, s := range o.shares {
		if s.ownerName != "" && !slices.Contains(r.Peers, s.ownerName) {
			r.Phase, r.Peers = "claimed", append(r.Peers, s.ownerName)
		}
	}
	if o.open {
		r.Phase = "open"
	}
	return r
}

func (p *pull) describe() Request {
	r := Request{Op: "hold", Phase: phaseNames[p.slowest()], Peers: p.peers(), Transport: p.transports()}
	if p.pullCalled {
		if r.Op = "pull"; !p.resolved && r.Phase == phaseNames[granted] {
			r.Phase = "following"
		}
	}
	if p.failed() {
		r.Phase = "stopping"
	}
	r.Bytes, r.TotalBytes = p.progress()
	return r
}

func (p *pull) peers() []string {
	addresses := make([]string, len(p.sources))
	for i, s := range p.sources {
		addresses[i] = s.Address
	}
	return addresses
}

func (p *pull) transports() string {
	var names []string
	for _, s := range p.sources {
		if s.transport != "" {
			names = append(names, s.transport)
		}
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ",")
}

func (p *pull) progress() (landed, total int) {
	for _, s := range p.sources {
		landed, total = landed+s.earlier, total+s.earlier+s.bytes
		if s.read != nil {
			landed += s.read.landed
		} else if s.phase >= copied && !p.failed() {
			landed += s.bytes
		}
	}
	return landed, total
}

// times divides the time since the pull's call, or since the hold's if no pull followed.
func (p *pull) times(now time.Duration) Times {
	copied := cmp.Or(p.copied, now)
	started := cmp.Or(p.started, copied)
	return Times{Wait: started - p.called, Read: copied - started, Confirm: now - copied, Total: now - p.called}
}
