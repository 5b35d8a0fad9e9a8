package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/reach"
	"github.com/kvhaul/kvhaul/internal/sidecar"
)

func (d checker) socket() Check {
	if d.running != nil {
		return finding(Pass, "the sidecar %q is running on %s", d.running.Name, d.config.Socket)
	}
	if err := sidecar.CheckSocket(d.config.Socket); err != nil {
		return finding(Fail, "%v", err).withFix("set socket to a short path of its own, in a folder that this user can write")
	}
	return finding(Pass, "%s is free", d.config.Socket)
}

func (d checker) listen() Check { return d.port("listen", d.config.Listen) }

func (d checker) metrics() Check {
	if d.config.Metrics == "" {
		return finding(Skip, "metrics is not set")
	}
	if d.config.Metrics == d.config.Listen && !strings.HasSuffix(d.config.Listen, ":0") {
		return finding(Fail, "%s is also the listen address", d.config.Metrics).withFix("give metrics another port")
	}
	return d.port("metrics", d.config.Metrics)
}

func (d checker) port(key, address string) Check {
	listener, err := net.Listen("tcp", address)
	switch {
	case err == nil:
		listener.Close()
		return finding(Pass, "%s is free", address)
	case errors.Is(err, syscall.EADDRINUSE) && d.running != nil:
		return finding(Skip, "%s is in use, as it would be by the running sidecar", address)
	case errors.Is(err, syscall.EADDRINUSE):
		return finding(Fail, "%s is in use", address).withFix("stop the program that `ss -ltnp` shows there, or give %s another port", key)
	}
	return finding(Fail, "%v", err).withFix("set %s to an address that `ip address` shows, with a port above 1023", key)
}

func (d checker) advertise(ctx context.Context) Check {
	if d.config.Advertise == "" {
		return finding(Skip, "tickets will carry the listen address")
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	name := reach.HostOf(d.config.Advertise)
	addresses, err := net.DefaultResolver.LookupHost(ctx, name)
	if err != nil {
		return finding(Warn, "%v", err).withFix("make sure that peers can resolve %s, or advertise an IP address", name)
	}
	return finding(Pass, "peers will dial %s", strings.Join(addresses, " or "))
}

// reach looks for addresses that mean something else on another machine.
func (d checker) reach(ctx context.Context) Check {
	found := reach.Warnings(ctx, d.config.Listen, d.config.Advertise)
	if d.config.SecretFile != "" || os.Getenv(launch.SecretVariable) != "" {
		found = append(found, reach.NeedlessSecret(d.config.Listen, d.config.Advertise)...)
	}
	for _, t := range d.config.Transports {
		for item := range strings.SplitSeq(t.Options["interfaces"], ",") {
			if ip, _ := netip.ParseAddr(strings.TrimSpace(item)); t.Name == "tcp" && reach.NeedsZone(ip) {
				found = append(found, fmt.Sprintf("tcp's interfaces has %s, which is %s", ip, reach.LinkLocal))
			}
		}
	}
	if len(found) > 0 {
		return finding(Warn, "%s", strings.Join(found, "; ")).withFix("for peers on other machines, use addresses that they can route to")
	}
	return finding(Pass, "no address is link-local, or loopback by surprise")
}
