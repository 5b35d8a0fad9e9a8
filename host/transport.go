package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/supervise"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A transport passes one supervisor's news to the ledger.
type transport struct {
	Transport
	world      *world
	index      int
	supervisor *supervise.Supervisor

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
func (w *world) startPlugins(ctx context.Context, cfg Config, bindHost string) error {
	advertiseHost, _, _ := splitAddress(w.host.address)
	starts := make(chan firstStart, len(cfg.Transports))
	for i, config := range cfg.Transports {
		// A restart must not depend on what the engine does later with its maps or its working folder.
		config.Env, config.Options = maps.Clone(config.Env), maps.Clone(config.Options)
		if path, err := filepath.Abs(config.Path); err == nil && config.Path != "" {
			config.Path = path
		}
		t := &transport{Transport: config, world: w, index: i, first: starts}
		t.supervisor = supervise.New(launch.Spec{
			Name: t.Name, Path: t.Path, SHA256: t.SHA256, Env: t.Env, Options: t.Options,
			Regions: []*arena.Arena{w.host.arena}, BindHost: bindHost, AdvertiseHost: advertiseHost,
			Timeout: cfg.Timeouts.Start, Log: w.logs.limiter(cfg.Logger.Named(t.Name)),
		}, cfg.Timeouts.Stall, t)
		w.transports = append(w.transports, t)
	}
	for _, t := range w.transports {
		w.running.Go(func() { t.stopErr = t.supervisor.Run(w.ctx) })
	}

	var failures []error
	for range w.transports {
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
	if len(failures) == len(w.transports) {
		return fmt.Errorf("no transport could start: %w", errors.Join(failures...))
	}
	return nil
}

func (w *world) Command(transport int, c *pluginpb.Command) {
	w.transports[transport].supervisor.Send(c)
}

func (w *world) Fence(transport int, f ledger.Fence) {
	t := w.transports[transport]
	t.supervisor.Fence(f.Deliberate)
	w.host.metrics.Fences.WithLabelValues(t.Name).Inc()
	w.log.Log(hclog.Warn, "fencing the "+t.Name+" plugin", "reason", f.Reason)
}

func (t *transport) reportFirst(err error) {
	if t.first != nil {
		t.first <- firstStart{t.Optional, err}
		t.first = nil
	}
}

func (t *transport) Up(p *launch.Plugin) {
	t.world.host.step(func(l *ledger.Ledger) {
		t.epoch = l.PluginUp(t.index, ledger.PluginInfo{PID: p.PID(), Version: p.Version, Detail: p.Detail, Address: p.Address})
	})
	t.world.log.Log(hclog.Info, "the "+t.Name+" plugin is ready", "pid", p.PID(), "version", p.Version, "epoch", t.epoch)
	t.lastFailure = ""
	t.reportFirst(nil)
}

func (t *transport) Report(r *pluginpb.Report) {
	t.world.host.step(func(l *ledger.Ledger) { l.PluginReport(t.index, t.epoch, r) })
}

func (t *transport) Down(how string, unfenced bool) {
	t.world.host.step(func(l *ledger.Ledger) { l.PluginDown(t.index, how, unfenced) })
	t.world.log.Log(hclog.Warn, "the "+t.Name+" plugin ended and will be restarted", "how", how)
}

func (t *transport) Failed(err error) {
	t.world.host.step(func(l *ledger.Ledger) { l.PluginFailed(t.index, err.Error()) })
	t.world.host.metrics.FailedStarts.WithLabelValues(t.Name).Inc()
	// An optional plugin may fail the same way for ever. If Open fails, its error says why.
	if err.Error() != t.lastFailure && (t.Optional || t.first == nil) {
		t.world.log.Log(hclog.Warn, "the "+t.Name+" plugin cannot start, and will be tried again", "error", err)
	}
	t.lastFailure = err.Error()
	t.reportFirst(fmt.Errorf("starting the %s plugin: %w", t.Name, err))
}
