package host

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/kvhaul/kvhaul/host/internal/driver"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerlink"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
)

// Reload changes a running host's config, and reads its secret files again. The incarnation and the
// arena stay, and no request fails for it, here or at a peer. When it returns, new pulls follow cfg.
//
// Cache, Listen and Advertise must be as they were, and Logger is ignored. A plugin whose path,
// SHA256, Env or Options differ is replaced as by [Host.RestartTransport], and so are all if a secret is
// no longer accepted. If cfg is wrong or a plugin cannot start, it returns the cause and nothing changes.
func (h *Host) Reload(ctx context.Context, cfg Config) error {
	cfg = cfg.withDefaults()
	trust, err := cfg.trust()
	if err != nil {
		return err
	}
	if err := h.checkFixed(cfg, trust).err(); err != nil {
		return err
	}
	return h.driver.Reload(ctx, h.settings(cfg, trust))
}

// RestartTransport starts the program of a transport anew, and returns when new pulls use that process.
// The old one finishes the reads that it has, here and for peers, for up to Timeouts.Pull; any that
// remain start over. If the new one cannot start or does not match its SHA256, the old one stays.
func (h *Host) RestartTransport(ctx context.Context, name string) error {
	return h.driver.Restart(ctx, strings.ToLower(name))
}

// checkFixed returns a problem for each setting that cfg changes and that a running host cannot.
func (h *Host) checkFixed(cfg Config, trust *peerlink.Trust) (p problems) {
	const fixed = ": that takes a restart"
	geometry, _ := cfg.Cache.geometry()
	if err := h.geometry.Same(geometry); err != nil {
		p.add("cache", "differs from the running one (%v)%s", err, fixed)
	}
	was, _, _ := splitAddress(h.listen)
	if host, port, _ := splitAddress(cfg.Listen); host != was || port != 0 && port != h.bound.Port {
		p.add("listen", "is %q, and the host listens on %s%s", cfg.Listen, h.bound, fixed)
	} else if address := cfg.address(h.bound); address != h.address {
		p.add("advertise", "would put %s in tickets, in place of %s%s", address, h.address, fixed)
	}
	if !trust.HasSecret() && !h.bound.IP.IsLoopback() {
		p.add("secret_file", "is needed, since the host listens on %s", h.bound)
	}
	return p
}

// address returns the address that goes in tickets.
func (c Config) address(bound *net.TCPAddr) string {
	if c.Advertise == "" {
		return bound.String()
	}
	return c.advertised(bound.Port)
}

// trust checks all of a config that has its defaults, and reads its secrets.
func (c Config) trust() (*peerlink.Trust, error) {
	secrets, err := c.secrets()
	if err := errors.Join(c.check().err(), err); err != nil {
		return nil, err
	}
	var networks []netip.Prefix
	for _, n := range c.AllowedNetworks {
		networks = append(networks, netip.MustParsePrefix(n)) // check has parsed it
	}
	return peerlink.NewTrust(secrets, networks)
}

// settings copies the maps and makes the paths absolute, so that a plugin's restart is not affected if
// the engine later changes its config or its working directory.
func (h *Host) settings(c Config, trust *peerlink.Trust) driver.Settings {
	s := driver.Settings{Trust: trust, DrainTimeout: c.Timeouts.Drain, Ledger: core.Settings{
		Name: strings.ToValidUTF8(c.Name, "?"), Attempts: c.Attempts, Checksum: c.Checksum,
		Stall: c.Timeouts.Stall, Lease: c.Timeouts.Lease, Pull: c.Timeouts.Pull, Hold: c.Timeouts.Hold,
	}}
	advertiseHost, _, _ := splitAddress(h.address)
	socketDir, _ := filepath.Abs(filepath.Dir(c.Socket)) // plugins' sockets go there only if no temporary folder works
	for _, t := range c.Transports {
		if path, err := filepath.Abs(t.Path); err == nil && t.Path != "" {
			t.Path = path
		}
		s.Plugins = append(s.Plugins, driver.Plugin{Optional: t.Optional, Spec: launch.Spec{
			Name: t.Name, Path: t.Path, SHA256: strings.ToLower(t.SHA256), Env: maps.Clone(t.Env), Options: maps.Clone(t.Options),
			PortOffset: c.PortOffset,
			Regions:    []*arena.Arena{h.arena}, Timeout: c.Timeouts.Start, TempDirs: []string{socketDir},
			BindHost: h.bound.AddrPort().Addr().Unmap().String(), AdvertiseHost: advertiseHost,
		}})
	}
	return s
}
