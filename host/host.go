// Package host moves KV-cache blocks between inference engines, through transports that run in
// processes of their own.
//
// An engine opens one Host for each tensor-parallel rank and keeps its cache in the host's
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
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/driver"
	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/peerlink"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
)

// A Host serves one rank's cache.
type Host struct {
	name, incarnation, address string

	timeouts Timeouts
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
	secret, err := cfg.secret()
	if err := errors.Join(cfg.check().err(), err); err != nil {
		return nil, err
	}
	var networks []netip.Prefix
	for _, n := range cfg.AllowedNetworks {
		networks = append(networks, netip.MustParsePrefix(n)) // check has parsed it
	}
	trust, err := peerlink.NewTrust(secret, networks)
	if err != nil {
		return nil, err
	}
	listener, err := listen(ctx, trust, cfg.Listen)
	if err != nil {
		return nil, err
	}

	geometry, _ := layout.New(layout.Spec(cfg.Cache))
	bound := listener.Addr().(*net.TCPAddr)
	h := &Host{name: cfg.Name, incarnation: randomHex(), address: bound.String(), timeouts: cfg.Timeouts}
	if cfg.Advertise != "" {
		h.address = cfg.advertised(bound.Port)
	}
	if h.arena, err = arena.New(geometry.Bytes()); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	if h.arena.HugeErr != nil {
		cfg.Logger.Warn("the arena is on small pages, so copies and restarts will be slower", "reason", h.arena.HugeErr)
	}

	var transports []string
	for _, t := range cfg.Transports {
		transports = append(transports, t.Name)
	}
	h.driver, err = driver.Start(ctx, driver.Config{
		Ledger: ledger.Config{
			Name: strings.ToValidUTF8(cfg.Name, "?"), Incarnation: h.incarnation, Cache: geometry, Transports: transports,
			Stall: cfg.Timeouts.Stall, Lease: cfg.Timeouts.Lease, Attempts: cfg.Attempts, Checksum: cfg.Checksum,
			Window: ledger.DefaultWindow,
		},
		Plugins: h.plugins(cfg.Transports, bound),
		Arena:   h.arena, Trust: trust, DrainTimeout: cfg.Timeouts.Drain, Logger: cfg.Logger,
	}, listener)
	if err != nil {
		return nil, err
	}
	h.close = sync.OnceValue(h.driver.Close)
	return h, nil
}

// plugins says how to start each transport. It copies the maps and makes the paths absolute, so
// that a restart is not affected if the engine later changes its config or its working directory.
func (h *Host) plugins(transports []Transport, bound *net.TCPAddr) (plugins []driver.Plugin) {
	advertiseHost, _, _ := splitAddress(h.address)
	for _, t := range transports {
		if path, err := filepath.Abs(t.Path); err == nil && t.Path != "" {
			t.Path = path
		}
		plugins = append(plugins, driver.Plugin{Optional: t.Optional, Spec: launch.Spec{
			Name: t.Name, Path: t.Path, SHA256: t.SHA256, Env: maps.Clone(t.Env), Options: maps.Clone(t.Options),
			Regions: []*arena.Arena{h.arena}, Timeout: h.timeouts.Start,
			BindHost: bound.AddrPort().Addr().Unmap().String(), AdvertiseHost: advertiseHost,
		}})
	}
	return plugins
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

// Close drains the host, then stops its plugins and frees the arena. Events can still be taken
// afterwards. To close without serving live requests, first call Drain with a context that has ended.
func (h *Host) Close() error { return h.close() }
