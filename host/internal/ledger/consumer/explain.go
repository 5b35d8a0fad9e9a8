package consumer

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// This file says what pulls are doing, and where their time went. It decides nothing.

// phaseNames are the words for phases in a list of requests. A pull is shown in the first phase that any
// of its sources is in.
var phaseNames = []struct {
	phase phase
	name  string
}{
	{contacting, "claiming"}, {admitted, "held"}, {waiting, "waiting"}, {reading, "reading"}, {diagnosing, "diagnosing"},
	{copied, "confirming"}, {checksumming, "checksumming"}, {confirming, "confirming"}, {settled, "held"},
}

func (p *pull) Describe() core.Description {
	d := core.Description{Op: "hold", Peers: p.peers(), Transport: p.transports()}
	for _, n := range phaseNames {
		if p.anyIn(n.phase) {
			d.Phase = n.name
			break
		}
	}
	if !p.holding {
		if d.Op = "pull"; !p.lastRound && d.Phase == "held" {
			d.Phase = "following"
		}
	}
	if p.failed() {
		d.Phase = "stopping"
	}
	d.Bytes, d.TotalBytes = p.progress()
	return d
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
		landed, total = landed+s.earlierBytes, total+s.earlierBytes+s.bytes
		if s.read != nil {
			landed += s.read.landed
		} else if s.in(copied|checksumming|confirming|settled) && !p.failed() {
			landed += s.bytes
		}
	}
	return landed, total
}

// times divides up the time since the pull's call, or since the hold's if no pull followed.
func (p *pull) times() core.Times {
	now := p.side.clock.Now()
	copiedAt := cmp.Or(p.copiedAt, now)
	startedAt := cmp.Or(p.startedAt, copiedAt)
	return core.Times{Wait: startedAt - p.calledAt, Read: copiedAt - startedAt, Confirm: now - copiedAt, Total: now - p.calledAt}
}

var waitingFormats = map[phase]string{
	contacting: ", and was waiting for %s to answer its claim",
	waiting:    ", and was waiting for a transport to %s",
	reading:    ", and was reading from %s",
	diagnosing: ", and was asking %s why a read had failed",
	confirming: ", and was waiting for %s to confirm",
}

// waitingFor says what the errand is waiting for, as the end of a timeout's cause, or returns "".
func (e *errand) waitingFor() string {
	if format, ok := waitingFormats[e.phase]; ok {
		return fmt.Sprintf(format, e.peer)
	}
	return ""
}

func (p *pull) waitingFor() string {
	for _, s := range p.sources {
		if words := s.waitingFor(); words != "" {
			return words
		}
	}
	for _, s := range p.sources {
		if s.open && !p.holding {
			return fmt.Sprintf(", and was waiting for %s to complete its offer", s.peer)
		}
	}
	return ""
}

// A PeerStatus describes a producer. host.PeerStatus documents its fields.
type PeerStatus struct{ Address, Name, Transport, Detail string }

// Peers describes the producers that have welcomed us.
func (s *Side) Peers() []PeerStatus {
	var all []PeerStatus
	for _, p := range core.Sorted(s.peers) {
		if p.producer != nil {
			all = append(all, PeerStatus{p.address, p.producer.name, p.lastTransport, p.fallbackReason})
		}
	}
	return all
}
