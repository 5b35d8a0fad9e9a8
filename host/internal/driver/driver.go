// Package driver runs a ledger against the real clock, sockets and plugin processes.
//
// Every input of the ledger (an API call, a message, a timer) goes through [Driver.Step], under one
// lock. The ledger's outputs come back as calls of the Driver's [ledger.IO] methods, still under
// that lock, so they only queue work and never block. They are in links.go (the side channel),
// plugins.go, checksum.go and events.go (waiters, metrics and the log). change.go starts plugins and
// applies settings, at first and later.
package driver

import (
	"context"
	"errors"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/metrics"
	"github.com/kvhaul/kvhaul/host/internal/peerlink"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// Config is what a driver needs. The caller has validated it.
type Config struct {
	Settings
	Incarnation, Address string
	Cache                *layout.Geometry
	Arena                *arena.Arena
	Logger               safelog.Queued
}

// Settings are what a reload may change.
type Settings struct {
	Ledger       core.Settings
	Plugins      []Plugin // by preference
	Trust        *peerlink.Trust
	DrainTimeout time.Duration
}

// A Driver owns one ledger and all the goroutines that feed it.
type Driver struct {
	Metrics     *metrics.Metrics
	Descriptors *gate.Pool

	arena         *arena.Arena
	logger        safelog.Queued
	settings      atomic.Pointer[Settings] // stored under mu
	started       time.Time                // the ledger's time zero
	server        *peerlink.Server
	checksumTurns chan struct{} // limits how many run at once
	log           *safelog.Limiter

	// changing is a lock that a wait can give up on. It is held while plugins or settings are being changed,
	// and guards the fields below.
	changing   chan struct{}
	transports []*transport // by preference
	former     []*transport // replaced, and perhaps still running
	lastID     plugins.ID
	pluginLogs map[string]*safelog.Limiter

	ctx     context.Context // ends when the driver closes
	cancel  context.CancelFunc
	running sync.WaitGroup

	// mu serializes the ledger's inputs and guards the fields below. Nothing blocks while it is held.
	mu           sync.Mutex
	ledger       *ledger.Ledger
	timer        *time.Timer
	timerAt      time.Duration             // in the ledger's time, or 0 if the timer is not set
	byID         map[plugins.ID]*transport // until they are released
	stopErr      error                     // names the plugins that could not be killed
	links        map[uint64]*peerlink.Link
	consumers    map[uint64]*peerlink.Consumer
	lastConsumer uint64
	checksums    map[uint64]context.CancelFunc // by job
	nextEvent    chan struct{}                 // closed at the next event; nil if nobody waits
	finished     bool                          // no more events will come
	closed       bool
}

// Start starts the plugins and then serves peers on listener. The driver owns listener and
// cfg.Arena: if Start fails, it has closed both.
func Start(ctx context.Context, cfg Config, listener net.Listener) (*Driver, error) {
	d := &Driver{
		arena:         cfg.Arena,
		logger:        cfg.Logger,
		log:           safelog.NewLimiter(cfg.Logger),
		changing:      make(chan struct{}, 1),
		pluginLogs:    map[string]*safelog.Limiter{},
		byID:          map[plugins.ID]*transport{},
		started:       time.Now(),
		checksumTurns: make(chan struct{}, checksumCores()),
		links:         map[uint64]*peerlink.Link{},
		consumers:     map[uint64]*peerlink.Consumer{},
		checksums:     map[uint64]context.CancelFunc{},
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.settings.Store(&cfg.Settings)
	d.Descriptors = gate.NewPool(func(message string, args ...any) { d.log.Log(hclog.Warn, message, args...) })
	d.Metrics = metrics.New(d.metricsState)
	d.ledger = ledger.New(core.Config{
		Settings: cfg.Ledger, Incarnation: cfg.Incarnation, Address: cfg.Address, Cache: cfg.Cache,
		Window: consumer.DefaultWindow, Descriptors: d.Descriptors.Limit(),
	}, d)
	d.timer = time.AfterFunc(math.MaxInt64, func() {
		d.Step(func(*ledger.Ledger) { d.timerAt = 0 })
	})

	if err := d.Reload(ctx, cfg.Settings); err != nil {
		return nil, errors.Join(err, listener.Close(), d.Close())
	}
	d.server = peerlink.Serve(listener, d.Descriptors, d.trust, cfg.Ledger.Stall, d)
	return d, nil
}

func (d *Driver) trust() *peerlink.Trust { return d.settings.Load().Trust }

// Step advances the ledger to the present time and gives it one input. It runs on the caller's
// goroutine, which saves each message a hand-off to an event loop. After Close, the ledger's time
// no longer advances.
func (d *Driver) Step(input func(*ledger.Ledger)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		input(d.ledger)
		return
	}
	now := time.Since(d.started)
	d.ledger.Clock.Advance(now)
	input(d.ledger)
	// A timer that fires too early is harmless, so it is only ever reset to an earlier time.
	if at, ok := d.ledger.Clock.NextDeadline(); ok && (d.timerAt == 0 || at < d.timerAt) {
		d.timerAt = at
		d.timer.Reset(at - now)
	}
}

// Drain refuses new requests, waits for the live ones until the drain timeout or ctx ends, and
// fails the rest. When it returns, every request has its event.
func (d *Driver) Drain(ctx context.Context) {
	idle := func(l *ledger.Ledger) bool { return l.Book.Live() == core.Live{} }
	d.Step((*ledger.Ledger).BeginClosing)
	ctx, cancel := context.WithTimeout(ctx, d.settings.Load().DrainTimeout)
	defer cancel()
	if d.Await(ctx, idle) != nil {
		d.Step(func(l *ledger.Ledger) { l.Book.AbortAll() })
		_ = d.Await(context.Background(), idle) // bounded by the fence's own timeout
	}
	d.Step(func(*ledger.Ledger) {
		d.finished = true
		d.wakeWaiters()
	})
}

// Close drains, closes the side channel, stops the plugins and frees the arena, in that order.
// It must be called only once.
func (d *Driver) Close() (err error) {
	d.Drain(context.Background())
	d.mu.Lock()
	d.closed = true
	d.timer.Stop()
	for id := range d.links {
		d.Disconnect(id)
	}
	d.mu.Unlock()

	if d.server != nil {
		err = d.server.Close()
	}
	d.cancel()
	d.changing <- struct{}{} // never released, so that no change can begin
	d.running.Wait()
	d.log.Flush()
	for _, log := range d.pluginLogs {
		log.Flush()
	}
	d.logger.Flush()
	return errors.Join(err, d.stopErr, d.arena.Close())
}

// Done is closed once Close has begun to stop the plugins.
func (d *Driver) Done() <-chan struct{} { return d.ctx.Done() }
