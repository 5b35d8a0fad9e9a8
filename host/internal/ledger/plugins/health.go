package plugins

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A plugin may answer its pings and still be of no use. It is then restarted, either because it says so
// itself or because our consumers complain.
//
// A complaint proves little: the fault may well be the consumer's, or a firewall's. So complaints only lead
// to a hearing, in which this host and a few other consumers probe the plugin. It is restarted only if it
// serves none of them, and nobody else meanwhile.

const (
	// MaxComplaints is how many connections to a plugin may fail, with no read working in between, before
	// there is a hearing.
	MaxComplaints = 3
	// cureInterval is the least time between two restarts for complaints, unless the first has helped one of
	// those who complained.
	cureInterval = 10 * time.Minute
)

// A Complaint identifies a Check in which a consumer blames a plugin. It may come again on a new link.
type Complaint struct {
	Incarnation string
	Check       uint64
}

// A reputation is what consumers have said of a transport's plugins.
type reputation struct {
	complaints  []Complaint   // the last few about the present epoch
	servedUntil time.Duration // a stall time after a consumer last got bytes
	nextHearing time.Duration
	accusers    []string // the incarnations for whose sake it was last restarted
}

// A hearing is the wait for the probes of one plugin.
type hearing struct {
	unanswered int
	accusers   []string
	waiters    []func()
}

func (p *Plugin) onUnhealthy(reason string) {
	p.Fence(Fence{Deliberate: true, Unwell: true, Reason: "it asked for a restart: " + safelog.Text(reason)})
}

// Complain counts a complaint about a plugin that is ready, and begins a hearing after too many.
func (p *Plugin) Complain(c Complaint) {
	if p.hearing != nil || slices.Contains(p.complaints, c) {
		return
	}
	p.complaints = append(p.complaints[max(0, len(p.complaints)+1-MaxComplaints):], c)
	if len(p.complaints) == MaxComplaints && p.set.clock.Now() >= p.nextHearing {
		p.beginHearing()
	}
}

func (p *Plugin) beginHearing() {
	h := &hearing{}
	for _, c := range p.complaints {
		h.accusers = append(h.accusers, c.Incarnation)
	}
	p.hearing = h
	if p.info.ProbeBytes == 0 { // a dial would prove nothing, so go by the reads that consumers have reported
		p.decide(p.set.clock.Now() < p.servedUntil)
		return
	}
	answered := func(carried bool) {
		if h.unanswered--; p.hearing == h && (carried || h.unanswered == 0) {
			p.decide(carried)
		}
	}
	h.unanswered = 1 + p.set.producer.AskWitnesses(p.Name, h.accusers, answered)
	p.set.consumer.ProbeSelf(p.Name, answered)
}

// decide ends the hearing.
func (p *Plugin) decide(serves bool) {
	now := p.set.clock.Now()
	if serves {
		p.complaints, p.nextHearing = nil, now+p.set.cfg.Stall
		p.endHearing()
		return
	}
	p.nextHearing, p.accusers = now+cureInterval, p.hearing.accusers
	p.Fence(Fence{Deliberate: true, Unwell: true, Reason: fmt.Sprintf("%d connections to it failed, and it serves nobody else", MaxComplaints)})
}

// AfterHearing calls wake once there is no hearing in which that consumer is an accuser. If the plugin is
// restarted, the consumer then learns so in time to run its read again. Those who probe for the hearing must
// never wait for it, and this host is always one of them.
func (p *Plugin) AfterHearing(incarnation string, wake func()) {
	if h := p.hearing; h != nil && slices.Contains(h.accusers, incarnation) && incarnation != p.set.cfg.Incarnation {
		h.waiters = append(h.waiters, wake)
	} else {
		wake()
	}
}

func (p *Plugin) endHearing() {
	if h := p.hearing; h != nil {
		p.hearing = nil
		for _, wake := range h.waiters {
			wake()
		}
	}
}

// Served notes that the consumer with that incarnation has received bytes over the named transport.
func (s *Set) Served(transport, incarnation string) {
	for _, p := range s.inUse {
		if p.Name != transport {
			continue
		}
		if p.complaints, p.servedUntil = nil, s.clock.Now()+s.cfg.Stall; slices.Contains(p.accusers, incarnation) {
			p.nextHearing, p.accusers = 0, nil
		}
		if p.hearing != nil {
			p.decide(true)
		}
	}
}
