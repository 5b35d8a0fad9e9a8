package e2e

import (
	"testing"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// An option changes a host's config.
type option func(testing.TB, *host.Config)

// configOf returns a host with a cache of 2 KiB a token, on tcp unless an option says otherwise.
func configOf(t testing.TB, name string, options ...option) host.Config {
	c := host.Config{
		Name: name, Listen: "127.0.0.1:0",
		Cache:    host.Cache{Model: "test", DType: "bfloat16", Layers: 2, KVHeads: 4, HeadSize: 64, Blocks: 64, BlockSize: 16},
		Timeouts: host.Timeouts{Start: waitLimit, Pull: never, Hold: never, Stall: never, Lease: never},
	}
	on("tcp")(t, &c)
	for _, o := range options {
		o(t, &c)
	}
	return c
}

// on gives a host the real transports of those names.
func on(names ...string) option {
	return func(t testing.TB, c *host.Config) {
		c.Transports = nil
		for _, name := range names {
			c.Transports = append(c.Transports, host.Transport{Name: name, Path: testbin.Build(t, "cmd/kvhaul-plugin-"+name)})
		}
	}
}

// onFaulty gives a host the faulty plugin, under the name of the transport that it wraps.
func onFaulty(p *faulty.Plugin) option {
	return with(func(c *host.Config) {
		c.Transports = []host.Transport{{Name: p.Env[faulty.TransportVariable], Path: p.Path, Env: p.Env}}
	})
}

func with(change func(*host.Config)) option {
	return func(_ testing.TB, c *host.Config) { change(c) }
}

var (
	briefStall = with(func(c *host.Config) { c.Timeouts.Stall = brief })
	briefLease = with(func(c *host.Config) { c.Timeouts.Lease = brief })
)
