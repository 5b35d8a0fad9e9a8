package driver

import (
	"context"
	"errors"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/supervise"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A Plugin says how to start one transport's plugin. The driver sets the Spec's Log.
type Plugin struct {
	launch.Spec
	Optional bool // the host does without it while it cannot start
}

// A transport connects one plugin's supervisor to the ledger. It is a supervise.Watcher, which passes on the
// plugin's starts, reports and exits.
type transport struct {
	plugins.Entry
	driver     *Driver
	spec       launch.Spec // guarded by driver.changing
	supervisor *supervise.Supervisor
	ctx        context.Context
	release    context.CancelFunc
	reported   chan struct{} // closed when the ledger knows how the first start went
	ended      chan struct{} // closed when no process is left

	// Guarded by the driver's lock.
	process  *launch.Plugin // the latest to start
	replaced bool

	// Only the supervisor's calls use these.
	epoch       uint64
	counted     map[string]uint64 // the last values of this epoch's counters
	lastFailure string
	hasReported bool
}

func (d *Driver) newTransport(name string) *transport {
	d.lastID++
	t := &transport{Entry: plugins.Entry{ID: d.lastID, Name: name}, driver: d, reported: make(chan struct{}), ended: make(chan struct{})}
	t.ctx, t.release = context.WithCancel(d.ctx)
	d.Metrics.AddTransport(name)
	return t
}

// run takes over the result of a first start, and returns when the ledger has it.
func (t *transport) run(spec launch.Spec, p *launch.Plugin, err error) {
	d := t.driver
	t.spec, t.supervisor = spec, supervise.New(spec, d.settings.Load().Ledger.Stall, t)
	d.running.Go(func() {
		defer close(t.ended)
		if err := t.supervisor.Run(t.ctx, p, err); err != nil {
			d.Step(func(*ledger.Ledger) { d.stopErr = errors.Join(d.stopErr, err) })
		}
	})
	select {
	case <-t.reported:
	case <-t.ended:
	}
}

func (t *transport) hasEnded() bool {
	select {
	case <-t.ended:
		return true
	default:
		return false
	}
}

func (d *Driver) Command(id plugins.ID, c *pluginpb.Command) { d.byID[id].process.Send(c) }

func (d *Driver) Fence(id plugins.ID, f plugins.Fence) {
	t := d.byID[id]
	t.supervisor.Fence(f.Deliberate && !f.Unwell)
	if t.replaced {
		d.log.Log(hclog.Info, "stopping the former "+t.Name+" plugin", "reason", f.Reason)
		return
	}
	d.Metrics.Fences.WithLabelValues(t.Name).Inc()
	if f.Unwell {
		d.Metrics.Crashes.WithLabelValues(t.Name).Inc()
	}
	d.log.Log(hclog.Warn, "fencing the "+t.Name+" plugin", "reason", f.Reason)
}

func (d *Driver) Release(id plugins.ID) {
	d.byID[id].release()
	delete(d.byID, id)
}

func (t *transport) reportFirst() {
	if !t.hasReported {
		t.hasReported = true
		close(t.reported)
	}
}

func (t *transport) Up(p *launch.Plugin) {
	t.driver.Step(func(l *ledger.Ledger) {
		t.process = p
		t.epoch = l.Plugins.Up(t.ID, plugins.Info{
			PID: p.PID(), Version: p.Version, Detail: p.Detail, Address: p.Address, LocalOnly: p.LocalOnly, ProbeBytes: p.ProbeBytes,
		})
	})
	t.driver.log.Log(hclog.Info, "the "+t.Name+" plugin is ready", "pid", p.PID(), "version", p.Version, "epoch", t.epoch)
	t.lastFailure, t.counted = "", map[string]uint64{}
	t.reportFirst()
}

func (t *transport) Report(r *pluginpb.Report) {
	for name, count := range r.GetPong().GetCounters() {
		if was, known := t.counted[name]; (!known || count > was) && t.driver.Metrics.AddOwn(t.Name, name, count-was) {
			t.counted[name] = count
		}
	}
	t.driver.Step(func(l *ledger.Ledger) { l.Plugins.Report(t.ID, t.epoch, r) })
}

func (t *transport) Down(how string, unfenced bool) {
	d := t.driver
	d.Step(func(l *ledger.Ledger) {
		if l.Plugins.Down(t.ID, how, unfenced) {
			d.Metrics.Crashes.WithLabelValues(t.Name).Inc()
		}
		if !t.replaced {
			d.log.Log(hclog.Warn, "the "+t.Name+" plugin ended and will be restarted", "how", how)
		}
	})
}

func (t *transport) Failed(err error) {
	t.driver.Step(func(l *ledger.Ledger) { l.Plugins.Failed(t.ID, err.Error()) })
	t.driver.Metrics.FailedStarts.WithLabelValues(t.Name).Inc()
	// Log each distinct failure once, since a plugin may fail the same way for ever.
	if err.Error() != t.lastFailure {
		t.driver.log.Log(hclog.Warn, "the "+t.Name+" plugin cannot start, and will be tried again", "error", err)
	}
	t.lastFailure = err.Error()
	t.reportFirst()
}
