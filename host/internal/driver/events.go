package driver

import (
	"context"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/metrics"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// Await calls done under the lock, now and after each event, until it returns true. If the host has been drained,
// so that no more events can come, it returns core.ErrShutdown.
func (d *Driver) Await(ctx context.Context, done func(*ledger.Ledger) bool) (err error) {
	for {
		var event <-chan struct{}
		d.Step(func(l *ledger.Ledger) {
			switch {
			case done(l):
			case d.finished:
				err = core.ErrShutdown
			default:
				if d.nextEvent == nil {
					d.nextEvent = make(chan struct{})
				}
				event = d.nextEvent
			}
		})
		if event == nil {
			return err
		}
		select {
		case <-event:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Detach ends an attached engine's requests, and its waits for events.
func (d *Driver) Detach(engine core.Caller) {
	d.Step(func(l *ledger.Ledger) {
		l.Book.Detach(engine)
		d.wakeWaiters()
	})
}

func (d *Driver) wakeWaiters() {
	if d.nextEvent != nil {
		close(d.nextEvent)
		d.nextEvent = nil
	}
}

func (d *Driver) Ended(e core.Event) {
	d.Metrics.Ended(e)
	d.wakeWaiters()
	if e.Code == "" {
		return
	}
	level := hclog.Warn
	switch e.Code {
	case core.Cancelled, core.Abandoned:
		level = hclog.Debug
	case core.Unfenced, core.Corrupt:
		level = hclog.Error
	}
	// The log is rate-limited by message. With the code in it, a flood of one failure hides no other.
	d.log.Log(level, e.Op+" failed: "+e.Code, "id", safelog.Text(e.ID), "cause", e.Cause)
}

func (d *Driver) LateCompletion() { d.Metrics.Late.Inc() }

func (d *Driver) FellBack(address, transport, why string, expected bool) {
	if expected {
		d.log.Log(hclog.Debug, "using another transport", "peer", address, "transport", transport, "reason", why)
		return
	}
	d.Metrics.Fallbacks.WithLabelValues(transport).Inc()
	d.log.Log(hclog.Warn, "falling back to another transport", "peer", address, "transport", transport, "reason", why)
}

func (d *Driver) Bypassed(transport string) { d.Metrics.Bypassed.WithLabelValues(transport).Inc() }

func (d *Driver) metricsState() (s metrics.State) {
	d.Step(func(l *ledger.Ledger) {
		s = metrics.State{Live: l.Book.Live(), Transports: l.Plugins.Status(), Peers: len(l.Consumer.Peers()), Draining: l.Book.Draining()}
	})
	return s
}
