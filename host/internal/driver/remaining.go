package driver

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

// maxCutOff bounds how many peers a refusal names.
const maxCutOff = 3

// difference returns the names of the transports that a change leaves, and of those that it removes.
func (d *Driver) difference(candidates []*candidate) (remaining, removed []string) {
	for _, c := range candidates {
		remaining = append(remaining, c.Name)
	}
	for _, t := range d.transports {
		if !slices.Contains(remaining, t.Name) {
			removed = append(removed, t.Name)
		}
	}
	return remaining, removed
}

// checkRemaining refuses a change that removes a transport which some peer cannot do without. The ledger finds
// that out by probing. So the plugins that the change adds are put to work first, as the least preferred.
func (d *Driver) checkRemaining(ctx context.Context, candidates []*candidate) error {
	remaining, removed := d.difference(candidates)
	if removed == nil {
		return nil
	}
	for _, c := range candidates {
		if c.isNew() && c.process != nil {
			t := d.newTransport(c.Name)
			d.Step(func(l *ledger.Ledger) { d.setTransports(l, append(slices.Clone(d.transports), t)) })
			t.run(c.Spec, c.process, nil)
			c.old, c.running, c.keep, c.onTrial, c.process = t, true, true, true, nil
		}
	}

	ended := make(chan []string, 1)
	d.Step(func(l *ledger.Ledger) { l.CheckRemaining(remaining, func(cutOff []string) { ended <- cutOff }) })
	select {
	case cutOff := <-ended:
		if cutOff == nil {
			return nil
		}
		return fmt.Errorf("without %s, %d of the peers in use would be cut off: %s",
			strings.Join(removed, " and "), len(cutOff), strings.Join(cutOff[:min(len(cutOff), maxCutOff)], "; "))
	case <-ctx.Done():
		return ctx.Err()
	}
}

// endTrials takes the plugins that checkRemaining has added out of the ledger again, and waits for their end.
func (d *Driver) endTrials(candidates []*candidate) {
	for _, c := range candidates {
		if c.onTrial {
			d.Step(func(l *ledger.Ledger) {
				d.setTransports(l, slices.DeleteFunc(slices.Clone(d.transports), func(t *transport) bool { return t == c.old }))
				l.Plugins.Dismiss(c.old.ID)
			})
			<-c.old.ended // bounded by the fence's own timeout
		}
	}
}
