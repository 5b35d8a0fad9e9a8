package plugins

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A plugin may answer its pings and still be of no use. It is then restarted, either because it says so
// itself or because our consumers complain.

const (
	// MaxComplaints is how many connections to a plugin may fail, with no read working in between.
	MaxComplaints = 3
	// cureInterval is the least time between two restarts for complaints, unless a read has worked
	// since. The fault may well be the consumers' or the network's.
	cureInterval = 10 * time.Minute
)

// A Complaint identifies a Check in which a consumer blames a plugin. It may come again on a new link.
type Complaint struct {
	Incarnation string
	Check       uint64
}

// A reputation is what consumers have said of a transport's plugins.
type reputation struct {
	complaints []Complaint // the last few about the present epoch
	nextCure   time.Duration
}

func (p *Plugin) onUnhealthy(reason string) {
	p.Fence(Fence{Deliberate: true, Unwell: true, Reason: "it asked for a restart: " + safelog.Text(reason)})
}

// Complain counts a complaint about a plugin that is ready, and restarts it after too many.
func (p *Plugin) Complain(c Complaint) {
	if slices.Contains(p.complaints, c) {
		return
	}
	p.complaints = append(p.complaints[max(0, len(p.complaints)+1-MaxComplaints):], c)
	if now := p.set.clock.Now(); len(p.complaints) == MaxComplaints && now >= p.nextCure {
		p.nextCure = now + cureInterval
		p.Fence(Fence{Deliberate: true, Unwell: true, Reason: fmt.Sprintf("%d connections to it failed, and no read worked meanwhile", MaxComplaints)})
	}
}

// Served notes that a consumer has received bytes over the named transport.
func (s *Set) Served(name string) {
	for _, p := range s.inUse {
		if p.Name == name {
			p.reputation = reputation{}
		}
	}
}
