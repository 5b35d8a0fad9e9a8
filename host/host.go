// Package host moves KV-cache blocks between inference engines, through transports that run in
// processes of their own.
//
// An engine opens one Host for each of its ranks and keeps its cache in the host's
// [Host.Arena]. The engine that ran a request's prefill calls [Host.Offer] and sends the ticket
// along with the request. The engine that will decode it calls [Host.Pull], or first [Host.Hold]
// if the request has to wait for blocks.
//
// All methods may be called concurrently, and those that start or cancel a request never wait
// for a network or a plugin. A request that was accepted ends with exactly one [Event], which
// gives its blocks back. Events are kept until the engine takes them with [Host.Next] or
// [Host.Events]: if it does not, new requests are refused with [ErrBusy] in the end.
package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/driver"
	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerlink"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/memory/quota"
	"github.com/kvhaul/kvhaul/internal/reach"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A Host serves one rank's cache.
type Host struct {
	incarnation, address string

	caller   core.Caller // whose requests and events these are: see Attach
	geometry *layout.Geometry
	listen   string // as the config has it
	bound    *net.TCPAddr
	warnings []string
	arena    *arena.Arena
	driver   *driver.Driver
	close    func() error
}

// Open makes the arena, starts the plugins and listens for peers. It takes at most Timeouts.Start
// after the arena has been allocated, and if it fails nothing is left running. Errors that lie in
// cfg are of the type *ConfigError. ctx bounds only the opening.
func Open(ctx context.Context, cfg Config) (*Host, error) {
	cfg = cfg.withDefaults()
	if cfg.Logger == nil {
		cfg.Logger = hclog.Default().Named("kvhaul")
	}
	if err := quota.CheckTasks(len(cfg.Transports)); err != nil {
		return nil, err
	}
	log := safelog.NewQueued(cfg.Logger)
	trust, err := cfg.trust()
	if err != nil {
		return nil, err
	}
	listener, err := listen(ctx, trust, cfg.Listen)
	if err != nil {
		return nil, err
	}

	geometry, _ := cfg.Cache.geometry()
	bound := reach.Bound(ctx, listener, cfg.Listen)
	h := &Host{incarnation: randomHex(), address: cfg.address(bound), geometry: geometry, listen: cfg.Listen, bound: bound}
	h.warnings = reach.Warnings(ctx, cfg.Listen, cfg.Advertise)
	if trust.HasSecret() {
		h.warnings = append(h.warnings, reach.NeedlessSecret(cfg.Listen, cfg.Advertise)...)
	}
	for _, warning := range h.warnings { // such addresses do serve peers on this machine
		log.Warn(warning, "fix", "for peers on other machines, listen on and advertise a routable address")
	}
	blocks := 0
	for _, g := range geometry.Groups {
		blocks += g.Blocks
	}
	if h.arena, err = arena.NewLeaving(geometry.Bytes(), quota.MemoryBeside(blocks, len(cfg.Transports))); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	if h.arena.HugeErr != nil {
		log.Warn("the arena is on small pages, so copies and restarts will be slower", "reason", h.arena.HugeErr)
	}

	h.driver, err = driver.Start(ctx, driver.Config{
		Settings: h.settings(cfg, trust), Incarnation: h.incarnation, Address: h.address, Cache: geometry, Arena: h.arena, Logger: log,
	}, listener)
	if err != nil {
		return nil, err
	}
	h.close = sync.OnceValue(h.driver.Close)
	return h, nil
}

func listen(ctx context.Context, trust *peerlink.Trust, address string) (net.Listener, error) {
	l, err := trust.Listen(ctx, address)
	switch {
	case errors.Is(err, peerlink.ErrUnauthorized):
		return nil, &ConfigError{Key: "listen", Message: fmt.Sprintf(
			"is %q, but a host without a secret listens only on loopback: set secret_file or KVHAUL_SECRET", address)}
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("%w: give each host a port of its own in listen, or port 0", err)
	}
	return l, err
}

// Arena returns the memory that holds the cache. It must not be touched after Close.
func (h *Host) Arena() []byte { return h.arena.Data }

// ArenaFile returns the arena's memfd, for another process to map. The host owns it.
func (h *Host) ArenaFile() *os.File { return h.arena.File }

// Drain refuses new requests and serves the live ones until they have ended, Timeouts.Drain has
// passed or ctx ends. It fails the rest as CodeShutdown. When it returns, every request has its event.
func (h *Host) Drain(ctx context.Context) { h.driver.Drain(ctx) }

// SetDraining makes the host refuse new requests with ErrShutdown, or take them again. Live requests
// are served for as long as they last. Once Drain or Close has been called there is no way back, and
// trying returns ErrShutdown.
func (h *Host) SetDraining(draining bool) (err error) {
	h.driver.Step(func(l *ledger.Ledger) { err = l.Book.SetDraining(draining) })
	return err
}

// Close drains the host, then stops its plugins and frees the arena. Events can still be taken
// afterwards. To close without serving live requests, first call Drain with a context that has ended.
func (h *Host) Close() error { return h.close() }
