package doctor

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/host"
)

var peerFixes = map[host.Code]string{
	host.CodeIncompatible: "make the named fields of cache the same in both configs",
	host.CodeUnauthorized: "give both hosts the same secret, and if allowed_networks is set, add the peer's network to it",
	host.CodeNoTransport:  "list a transport such as tcp in both configs, and open the peer's firewall to that plugin's port as well as to its listen port",
}

const mtuFix = "if the peer is running, give both machines and every switch between them the same MTU; `ping -M do -s SIZE` shows what passes"

const unreachableFix = "check that the peer is running, that this is its listen address, and that no firewall is between"

// peer connects to a host with this config's settings. It moves payload, but no KV.
func (d checker) peer(ctx context.Context, address string) Check {
	cache := d.config.Cache
	cache.Blocks, cache.Groups = min(cache.Blocks, 1), slices.Clone(cache.Groups)
	for i := range cache.Groups {
		cache.Groups[i].Blocks = 1
	}
	config := d.trialConfig(cache, d.config.Transports...)
	for i := range config.Transports {
		config.Transports[i].Optional = true // each has a finding of its own
	}
	h, err := host.Open(ctx, config)
	if err != nil {
		return failedStart(err)
	}
	defer h.Close()

	transport, err := h.Probe(ctx, address)
	if err != nil {
		fix := unreachableFix
		if probe, ok := errors.AsType[*host.ProbeError](err); ok {
			if fix = cmp.Or(peerFixes[probe.Code], fix); strings.Contains(probe.Cause, "MTU") {
				fix = mtuFix
			}
		}
		return finding(Fail, "%v", err).withFix("%s", fix)
	}
	check := finding(Pass, "reachable and compatible; pulls will use %s", transport)
	for _, p := range h.Status().Peers {
		if p.Detail != "" {
			check.Detail += " (" + p.Detail + ")"
		}
		if strings.Contains(p.Detail, "MTU") { // the first pulls would stall before they fell back
			check = check.withFix("%s", mtuFix)
			check.Status = Warn
		}
	}
	return check
}
