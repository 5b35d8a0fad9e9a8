package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// Reload applies next whole or, if it returns an error, not at all.
func (d *Driver) Reload(ctx context.Context, next Settings) error {
	return d.exclusively(ctx, func(ctx context.Context) error {
		// Whoever had a secret has had the keys in our plugins' addresses, so those must change with it.
		rekey := next.Trust.Drops(d.trust())
		candidates := d.candidates(next.Plugins)
		for _, c := range candidates {
			c.keep = c.old != nil && sameProcess(c.old.spec, c.Spec) && !rekey && (c.running || c.Optional)
			c.check = c.keep && !c.Optional
		}
		err := d.change(ctx, next, candidates)
		if err == nil && rekey {
			d.Step((*ledger.Ledger).HurryRetirements)
		}
		return err
	})
}

// Restart replaces one transport's plugin with a new process of whatever program is now in its place.
func (d *Driver) Restart(ctx context.Context, name string) error {
	return d.exclusively(ctx, func(ctx context.Context) error {
		now := *d.settings.Load()
		candidates := d.candidates(now.Plugins)
		var names []string
		for _, c := range candidates {
			c.keep, c.Optional, names = c.Name != name, false, append(names, c.Name)
		}
		if !slices.Contains(names, name) {
			return fmt.Errorf("%w: there is no transport %.80q, only %q", ledger.ErrInvalid, name, names)
		}
		return d.change(ctx, now, candidates)
	})
}

// exclusively runs one change at a time, under a context that also ends when the driver closes.
func (d *Driver) exclusively(ctx context.Context, change func(context.Context) error) error {
	select {
	case d.changing <- struct{}{}:
		defer func() { <-d.changing }()
	case <-ctx.Done():
		return ctx.Err()
	case <-d.ctx.Done():
		return ledger.ErrShutdown
	}
	closing := false
	if d.Step(func(l *ledger.Ledger) { closing = l.Closing() }); closing {
		return ledger.ErrShutdown
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.ctx, cancel)()
	err := change(ctx)
	if err != nil && d.ctx.Err() != nil {
		return ledger.ErrShutdown
	}
	return err
}

// A candidate is one transport of the settings that are being applied.
type candidate struct {
	Plugin
	old     *transport // of the same name, if there is one
	running bool       // old's last start did not fail
	keep    bool       // old stays
	check   bool       // but the program that a restart would run must be there

	process *launch.Plugin
	err     error
	vacancy *transport // the slot that old has made way for
	former  *transport // one with the same port that has been replaced, and has not ended yet
}

func (d *Driver) candidates(plugins []Plugin) (all []*candidate) {
	var states []ledger.TransportStatus
	d.Step(func(l *ledger.Ledger) { states = l.Transports() })
	d.former = slices.DeleteFunc(d.former, (*transport).hasEnded)
	for _, p := range plugins {
		if d.pluginLogs[p.Name] == nil {
			d.pluginLogs[p.Name] = safelog.NewLimiter(d.logger.Named(p.Name))
		}
		c := &candidate{Plugin: p}
		c.Log = d.pluginLogs[p.Name]
		if i := slices.IndexFunc(d.transports, func(t *transport) bool { return t.Name == p.Name }); i >= 0 {
			c.old, c.running = d.transports[i], states[i].State != "down"
		}
		if i := slices.IndexFunc(d.former, c.wantsPortOf); i >= 0 {
			c.former = d.former[i]
		}
		all = append(all, c)
	}
	return all
}

func sameProcess(a, b launch.Spec) bool {
	return a.Path == b.Path && a.SHA256 == b.SHA256 && maps.Equal(a.Env, b.Env) && maps.Equal(a.Options, b.Options)
}

func (c *candidate) wantsPortOf(t *transport) bool {
	return t.Name == c.Name && t.spec.Options["port"] == c.Options["port"]
}

// blocked reports whether it is a process of ours that kept the new one from starting.
func (c *candidate) blocked() bool {
	return launch.InUse(c.err) && (c.former != nil || c.running && c.vacancy == nil && c.wantsPortOf(c.old))
}

// refusal returns the error for which the change is refused, if c has one. Even an optional plugin is
// not given up for one that cannot start.
func (c *candidate) refusal() error {
	if c.err == nil || c.blocked() || c.Optional && !c.running {
		return nil
	}
	return c.failure()
}

func (c *candidate) failure() error { return fmt.Errorf("starting the %s plugin: %w", c.Name, c.err) }

// change starts the new plugins beside the old ones, and touches nothing until all have started.
func (d *Driver) change(ctx context.Context, next Settings, candidates []*candidate) error {
	err := startAll(ctx, candidates)
	if err == nil {
		err = d.checkSomeRuns(candidates)
	}
	for _, c := range candidates {
		for err == nil && c.blocked() {
			d.vacate(c)
			c.process, c.err = launch.Start(ctx, c.Spec)
			err = c.refusal()
		}
	}
	if err == nil { // a plugin that was let in by the loop may be optional, and have failed
		err = cmp.Or(ctx.Err(), d.checkSomeRuns(candidates))
	}
	if err != nil {
		return errors.Join(err, d.undo(candidates))
	}
	d.commit(next, candidates)
	return nil
}

func startAll(ctx context.Context, candidates []*candidate) error {
	starts, startsCtx := errgroup.WithContext(ctx)
	for _, c := range candidates {
		starts.Go(func() error {
			if c.check {
				c.err = launch.Check(startsCtx, c.Spec)
			} else if !c.keep {
				c.process, c.err = launch.Start(startsCtx, c.Spec)
			}
			return c.refusal()
		})
	}
	err := starts.Wait()
	return cmp.Or(ctx.Err(), err)
}

// checkSomeRuns refuses a change that would leave no transport working, unless none works now and
// none has been tried.
func (d *Driver) checkSomeRuns(candidates []*candidate) error {
	var failures []error
	for _, c := range candidates {
		if c.process != nil || c.blocked() || c.keep && c.running {
			return nil
		} else if c.err != nil {
			failures = append(failures, c.failure())
		}
	}
	if failures != nil {
		return fmt.Errorf("no transport could start: %w", errors.Join(failures...))
	}
	var states []ledger.TransportStatus
	d.Step(func(l *ledger.Ledger) { states = l.Transports() })
	if i := slices.IndexFunc(states, func(s ledger.TransportStatus) bool { return s.State != "down" }); i >= 0 {
		return fmt.Errorf("without %s no transport would work, since the others cannot start", states[i].Name)
	}
	return nil
}

// vacate stops a plugin that holds what a new one needs, such as a fixed port. Pulls wait for the
// new one meanwhile, here and at our peers, and the reads that were under way start over.
func (d *Driver) vacate(c *candidate) {
	holder := c.former
	if c.former = nil; holder == nil {
		holder, c.vacancy = c.old, d.newTransport(c.Name)
		order := slices.Clone(d.transports)
		order[slices.Index(order, c.old)] = c.vacancy
		d.Step(func(l *ledger.Ledger) { d.setTransports(l, order) })
	}
	d.Step(func(l *ledger.Ledger) { l.Dismiss(holder.ID) })
	<-holder.ended // bounded by the fence's own timeout
}

// undo stops the new plugins, and starts again those that made way for them.
func (d *Driver) undo(candidates []*candidate) (err error) {
	for _, c := range candidates {
		if c.process != nil {
			err = errors.Join(err, c.process.Stop())
		}
		if c.vacancy != nil {
			p, failure := launch.Start(d.ctx, c.old.spec)
			if c.vacancy.run(c.old.spec, p, failure); failure != nil {
				err = errors.Join(err, fmt.Errorf("%s is now down, since its former plugin had to make way and does not start again: %w", c.Name, failure))
			}
		}
	}
	return err
}

func (d *Driver) commit(next Settings, candidates []*candidate) {
	var order []*transport
	for _, c := range candidates {
		switch {
		case c.keep:
			order = append(order, c.old)
		case c.vacancy != nil:
			order = append(order, c.vacancy)
		default:
			order = append(order, d.newTransport(c.Name))
		}
	}
	d.Step(func(l *ledger.Ledger) {
		before := d.settings.Swap(&next)
		if l.Configure(next.Ledger); !next.Trust.Equal(before.Trust) {
			d.applyTrust(l)
		}
		d.setTransports(l, order)
	})
	for i, c := range candidates {
		if c.keep {
			c.old.spec = c.Spec
			c.old.supervisor.Configure(c.Spec, next.Ledger.Stall)
		} else {
			order[i].run(c.Spec, c.process, c.err)
		}
	}
}

func (d *Driver) setTransports(l *ledger.Ledger, order []*transport) {
	for _, t := range d.transports {
		if t.replaced = !slices.Contains(order, t); t.replaced {
			d.former = append(d.former, t)
		}
	}
	var slots []ledger.Slot
	for _, t := range order {
		d.slots[t.ID], slots = t, append(slots, t.Slot)
	}
	d.transports = order
	l.SetTransports(slots)
}
