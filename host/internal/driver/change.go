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
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/internal/memory/quota"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// Reload applies next whole or, if it returns an error, not at all.
func (d *Driver) Reload(ctx context.Context, next Settings) error {
	return d.exclusively(ctx, func(ctx context.Context) error {
		// A peer that had a secret also knows the keys in our plugins' addresses. So when a secret is dropped,
		// every plugin is replaced, which gives it a new key.
		rekey := next.Trust.Drops(d.trust())
		candidates := d.candidates(next.Plugins)
		// A transport that replaces another is tried out before the change, which would tell those peers its key.
		if _, removed := d.difference(candidates); rekey && removed != nil && slices.ContainsFunc(candidates, (*candidate).isNew) {
			return errors.New("one reload cannot both drop a secret and replace a transport by another: make two of it")
		}
		for _, c := range candidates {
			c.keep = c.old != nil && sameProcess(c.old.spec, c.Spec) && !rekey && (c.running || c.Optional)
			c.check = c.keep && !c.Optional
		}
		err := d.change(ctx, next, candidates)
		if err == nil && rekey {
			d.Step(func(l *ledger.Ledger) { l.Plugins.HurryRetirements() })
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
			return fmt.Errorf("%w: there is no transport %.80q, only %q", core.ErrInvalid, name, names)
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
		return core.ErrShutdown
	}
	closing := false
	if d.Step(func(l *ledger.Ledger) { closing = l.Book.Closing() }); closing {
		return core.ErrShutdown
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.ctx, cancel)()
	err := change(ctx)
	if err != nil && d.ctx.Err() != nil {
		return core.ErrShutdown
	}
	return err
}

// A candidate is one transport of the settings that are being applied.
type candidate struct {
	Plugin
	old     *transport // the one in use under the same name, if there is one
	running bool       // old's last start did not fail
	keep    bool       // old stays in use
	check   bool       // old stays, but its program must still be in place for a later restart

	onTrial bool // it is new, and old is its own transport, which is in the ledger only for checkRemaining

	process *launch.Plugin
	err     error
	vacancy *transport // stands in for old, which had to be stopped before the new plugin could start
	former  *transport // one with the same port that was replaced earlier, and has not ended yet
}

func (d *Driver) candidates(wanted []Plugin) (all []*candidate) {
	var states []plugins.Status
	d.Step(func(l *ledger.Ledger) { states = l.Plugins.Status() })
	d.former = slices.DeleteFunc(d.former, (*transport).hasEnded)
	for _, p := range wanted {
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
	return a.Path == b.Path && a.SHA256 == b.SHA256 && a.PortOffset == b.PortOffset && maps.Equal(a.Env, b.Env) && maps.Equal(a.Options, b.Options)
}

func (c *candidate) isNew() bool { return c.old == nil }

func (c *candidate) wantsPortOf(t *transport) bool {
	return t.Name == c.Name && t.spec.Options["port"] == c.Options["port"] && t.spec.PortOffset == c.PortOffset
}

// blocked reports whether the new plugin failed to start only because an older one of ours holds its port.
func (c *candidate) blocked() bool {
	return launch.InUse(c.err) && (c.former != nil || c.running && c.vacancy == nil && c.wantsPortOf(c.old))
}

// refusal returns the error for which the change is refused, if c has one. An optional plugin may fail to
// start, unless it is to replace one that runs.
func (c *candidate) refusal() error {
	if c.err == nil || c.blocked() || c.Optional && !c.running {
		return nil
	}
	return c.failure()
}

func (c *candidate) failure() error { return fmt.Errorf("starting the %s plugin: %w", c.Name, c.err) }

// change starts the new plugins beside the old ones, and touches nothing until all have started.
func (d *Driver) change(ctx context.Context, next Settings, candidates []*candidate) error {
	starting := 0
	for _, c := range candidates {
		if !c.keep {
			starting++
		}
	}
	if err := quota.CheckTasks(starting); err != nil {
		return err
	}
	err := startAll(ctx, candidates)
	if err == nil {
		err = d.checkSomeRuns(candidates)
	}
	makeWay := func(isNew bool) {
		for _, c := range candidates {
			for err == nil && c.blocked() && isNew == c.isNew() {
				d.vacate(c)
				c.process, c.err = launch.Start(ctx, c.Spec)
				err = c.refusal()
			}
		}
	}
	if makeWay(true); err == nil {
		err = d.checkRemaining(ctx, candidates) // before any plugin that is in use is stopped
	}
	makeWay(false)
	if err == nil { // check again, since an optional plugin may have failed in makeWay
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

// checkSomeRuns refuses a change that would leave no transport working. It allows one that starts no
// plugin while all are down already, since that makes nothing worse.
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
	var states []plugins.Status
	d.Step(func(l *ledger.Ledger) { states = l.Plugins.Status() })
	if i := slices.IndexFunc(states, func(s plugins.Status) bool { return s.State != "down" }); i >= 0 {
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
	d.Step(func(l *ledger.Ledger) { l.Plugins.Dismiss(holder.ID) })
	<-holder.ended // bounded by the fence's own timeout
}

// undo stops the new plugins, and starts again those that made way for them.
func (d *Driver) undo(candidates []*candidate) (err error) {
	d.endTrials(candidates)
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
	var entries []plugins.Entry
	for _, t := range order {
		d.byID[t.ID], entries = t, append(entries, t.Entry)
	}
	d.transports = order
	l.Plugins.SetOrder(entries)
}
