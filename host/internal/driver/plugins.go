package driver

import (
	"context"
	"errors"
	"fmt"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/supervise"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A Plugin says how to start one transport's plugin. The driver sets the Spec's Log.
type Plugin struct {
	launch.Spec
	Optional bool // Start succeeds even if this plugin cannot start
}

// A transport is a supervise.Watcher that passes one plugin's starts, reports and exits to the ledger.
type transport struct {
	Plugin
	driver     *Driver
	index      int
	supervisor *supervise.Supervisor
	process    *launch.Plugin // the latest to start; guarded by the driver's lock

	// Only the supervisor's calls use these.
	first       chan<- firstStart // nil once the first start has been reported
	epoch       uint64
	lastFailure string
	stopErr     error
}

type firstStart struct {
	optional bool
	err      error
}

// startPlugins starts every transport's supervisor and waits for each one's first start.
func (d *Driver) startPlugins(ctx context.Context) error {
	starts := make(chan firstStart, len(d.cfg.Plugins))
	for i, p := range d.cfg.Plugins {
		p.Log = d.logs.limiter(d.cfg.Logger.Named(p.Name))
		t := &transport{Plugin: p, driver: d, index: i, first: starts}
		t.supervisor = supervise.New(p.Spec, d.cfg.Ledger.Stall, t)
		d.transports = append(d.transports, t)
	}
	for _, t := range d.transports {
		d.running.Go(func() { t.stopErr = t.supervisor.Run(d.ctx) })
	}

	var failures []error
	for range d.transports {
		select {
		case start := <-starts:
			if start.err != nil && !start.optional {
				return start.err
			} else if start.err != nil {
				failures = append(failures, start.err)
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if len(failures) == len(d.transports) {
		return fmt.Errorf("no transport could start: %w", errors.Join(failures...))
	}
	return nil
}

func (d *Driver) Command(transport int, c *pluginpb.Command) {
	d.transports[transport].process.Send(c)
}

func (d *Driver) Fence(transport int, f ledger.Fence) {
	t := d.transports[transport]
	t.supervisor.Fence(f.Deliberate)
	d.Metrics.Fences.WithLabelValues(t.Name).Inc()
	d.log.Log(hclog.Warn, "fencing the "+t.Name+" plugin", "reason", f.Reason)
}

func (t *transport) reportFirst(err error) {
	if t.first != nil {
		t.first <- firstStart{t.Optional, err}
		t.first = nil
	}
}

func (t *transport) Up(p *launch.Plugin) {
	t.driver.Step(func(l *ledger.Ledger) {
		t.process = p
		t.epoch = l.PluginUp(t.index, ledger.PluginInfo{PID: p.PID(), Version: p.Version, Detail: p.Detail, Address: p.Address})
	})
	t.driver.log.Log(hclog.Info, "the "+t.Name+" plugin is ready", "pid", p.PID(), "version", p.Version, "epoch", t.epoch)
	t.lastFailure = ""
	t.reportFirst(nil)
}

func (t *transport) Report(r *pluginpb.Report) {
	t.driver.Step(func(l *ledger.Ledger) { l.PluginReport(t.index, t.epoch, r) })
}

func (t *transport) Down(how string, unfenced bool) {
	t.driver.Step(func(l *ledger.Ledger) { l.PluginDown(t.index, how, unfenced) })
	t.driver.log.Log(hclog.Warn, "the "+t.Name+" plugin ended and will be restarted", "how", how)
}

func (t *transport) Failed(err error) {
	t.driver.Step(func(l *ledger.Ledger) { l.PluginFailed(t.index, err.Error()) })
	t.driver.Metrics.FailedStarts.WithLabelValues(t.Name).Inc()
	// Log each distinct failure once, since a plugin may fail the same way for ever. A required
	// plugin's first failure is not logged, because Start returns it.
	if err.Error() != t.lastFailure && (t.Optional || t.first == nil) {
		t.driver.log.Log(hclog.Warn, "the "+t.Name+" plugin cannot start, and will be tried again", "error", err)
	}
	t.lastFailure = err.Error()
	t.reportFirst(fmt.Errorf("starting the %s plugin: %w", t.Name, err))
}
