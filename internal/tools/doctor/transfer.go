package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/reach"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// trialCache is 8 MiB.
var trialCache = host.Cache{
	Model: "doctor", DType: "float16", Layers: 4, KVHeads: 8, HeadSize: 128, Blocks: 32, BlockSize: 16,
	Order: []string{"layer", "kv", "block", "token", "head"}, TPSize: 1,
}

// trialConfig returns the config of a host that is like the real one, but takes none of its ports.
func (d checker) trialConfig(cache host.Cache, transports ...host.Transport) host.Config {
	c := d.config
	c.Cache, c.Logger, c.Timeouts.Drain = cache, hclog.NewNullLogger(), time.Nanosecond
	c.Listen, c.Advertise = net.JoinHostPort(reach.HostOf(c.Listen), "0"), reach.HostOf(c.Advertise)
	c.Transports, c.TransportDefaults = nil, nil // the transports have taken those
	for _, t := range transports {
		t.Options = maps.Clone(t.Options)
		delete(t.Options, "port")
		delete(t.Options, "advertise_port") // what forwards it may be out of this machine's reach
		c.Transports = append(c.Transports, t)
	}
	return c
}

func (d checker) transport(ctx context.Context, t host.Transport) Check {
	check := d.trial(ctx, t)
	if check.Status == Fail && t.Optional {
		check.Status, check.Detail = Warn, check.Detail+" (it is optional)"
	}
	return check
}

// trial moves bytes between two hosts that have this transport alone.
func (d checker) trial(ctx context.Context, t host.Transport) Check {
	program, err := launch.Find(t.Name, t.Path)
	if err != nil {
		return finding(Fail, "%v", err).withFix("put kvhaul-plugin-%s beside kvhaul or on PATH, or set the transport's path", t.Name)
	}
	t.Optional = false
	source, sink := d.trialConfig(trialCache, t), d.trialConfig(trialCache, t)
	sink.AllowedNetworks = nil // it need not list this machine
	if port, fixed := t.Options["port"]; fixed && d.running == nil {
		source.Transports[0].Options["port"] = port // one of the two can try it
	}

	producer, err := host.Open(ctx, source)
	if err != nil {
		return failedStart(err)
	}
	defer producer.Close()
	consumer, err := host.Open(ctx, sink)
	if err != nil {
		return failedStart(err)
	}
	defer consumer.Close()

	moved, err := transfer(ctx, producer, consumer)
	if err != nil {
		return finding(Fail, "%s started, but a pull within this machine failed: %v", program, err).withFix(
			"check the transport's options and that this machine can dial its own advertised address; `kvhaul conform %s` tests the plugin", program)
	}
	plugin := consumer.Status().Transports[0]
	return finding(Pass, "%s", strings.TrimSuffix(fmt.Sprintf(
		"%s %s moved %s, verified; %s", program, plugin.Version, arena.Size(moved), plugin.Detail), "; "))
}

func failedStart(err error) Check {
	check := finding(Fail, "%v", err)
	if _, ok := errors.AsType[*net.OpError](err); ok {
		return check.withFix("mend listen first")
	}
	if _, ok := errors.AsType[*host.ConfigError](err); ok {
		return check.withFix("mend secret first")
	}
	return check.withFix("supply what the plugin asks for, or correct the transport's options, env, path or sha256")
}

func transfer(ctx context.Context, producer, consumer *host.Host) (int, error) {
	layout, err := rig.Layout(trialCache)
	if err != nil {
		return 0, err
	}
	from := pattern.Request{Seed: 1, Tokens: trialCache.Blocks * trialCache.BlockSize}
	to := from
	for block := range trialCache.Blocks {
		from.Blocks, to.Blocks = append(from.Blocks, block), append(to.Blocks, trialCache.Blocks-1-block)
	}
	layout.Fill(producer.Arena(), from)

	ticket, err := producer.Offer(host.Offer{ID: "doctor", Blocks: from.Blocks, Tokens: from.Tokens})
	if err != nil {
		return 0, err
	}
	if err := consumer.Pull(host.Pull{ID: "doctor", Tickets: []host.Ticket{ticket}, Blocks: to.Blocks}); err != nil {
		return 0, err
	}
	event, err := consumer.Next(ctx)
	if err != nil {
		return 0, err
	}
	if !event.OK() {
		return 0, fmt.Errorf("%s: %s", event.Code, event.Cause)
	}
	return event.Bytes, layout.Verify(consumer.Arena(), to)
}
