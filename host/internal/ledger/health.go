package ledger

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A plugin may answer its pings and still be of no use. It can say so itself, or its readers can.

const (
	// maxComplaints is how many connections to a plugin may fail, with no read working in between.
	maxComplaints = 3
	// cureInterval is the least time between two restarts for complaints, unless a read has worked
	// since. The fault may well be the readers' or the network's.
	cureInterval = 10 * time.Minute
)

// A reputation is what consumers have said of a transport's plugins.
type reputation struct {
	complaints []claimant // the last Checks that blamed the present epoch
	nextCure   time.Duration
}

func (l *Ledger) onUnhealthy(p *plugin, reason string) {
	l.fence(p, Fence{Deliberate: true, Unwell: true, Reason: "it asked for a restart: " + safelog.Text(reason)})
}

// onComplaint counts a Check that blames p, which is ready. A Check may come again on a new link.
func (l *Ledger) onComplaint(p *plugin, c *consumer, m *peerpb.Check) {
	check := claimant{c.incarnation, m.Id}
	if !m.Complaint || slices.Contains(p.complaints, check) {
		return
	}
	p.complaints = append(p.complaints[max(0, len(p.complaints)+1-maxComplaints):], check)
	if len(p.complaints) == maxComplaints && l.now >= p.nextCure {
		p.nextCure = l.now + cureInterval
		l.fence(p, Fence{Deliberate: true, Unwell: true, Reason: fmt.Sprintf("%d connections to it failed, and no read worked meanwhile", maxComplaints)})
	}
}

// transportWorks notes that a consumer has got bytes over that transport.
func (l *Ledger) transportWorks(name string) {
	for _, p := range l.plugins {
		if p.name == name {
			p.reputation = reputation{}
		}
	}
}
