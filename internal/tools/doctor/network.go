package doctor

import (
	"context"
	"errors"
	"net"
	"strings"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/internal/sidecar"
)

func (e exam) socket() Check {
	if e.running != nil {
		return finding(Pass, "the sidecar %q is running on %s", e.running.Name, e.config.Socket)
	}
	if err := sidecar.CheckSocket(e.config.Socket); err != nil {
		return finding(Fail, "%v", err).withFix("set socket to a short path of its own, in a folder that this user can write")
	}
	return finding(Pass, "%s is free", e.config.Socket)
}

func (e exam) listen() Check { return e.port("listen", e.config.Listen) }

func (e exam) metrics() Check {
	if e.config.Metrics == "" {
		return finding(Skip, "metrics is not set")
	}
	if e.config.Metrics == e.config.Listen && !strings.HasSuffix(e.config.Listen, ":0") {
		return finding(Fail, "%s is also the listen address", e.config.Metrics).withFix("give metrics another port")
	}
	return e.port("metrics", e.config.Metrics)
}

func (e exam) port(key, address string) Check {
	listener, err := net.Listen("tcp", address)
	switch {
	case err == nil:
		listener.Close()
		return finding(Pass, "%s is free", address)
	case errors.Is(err, syscall.EADDRINUSE) && e.running != nil:
		return finding(Skip, "%s is in use, as it would be by the running sidecar", address)
	case errors.Is(err, syscall.EADDRINUSE):
		return finding(Fail, "%s is in use", address).withFix("stop the program that `ss -ltnp` shows there, or give %s another port", key)
	}
	return finding(Fail, "%v", err).withFix("set %s to an address that `ip address` shows, with a port above 1023", key)
}

func (e exam) advertise(ctx context.Context) Check {
	if e.config.Advertise == "" {
		return finding(Skip, "tickets will carry the listen address")
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	name := hostOf(e.config.Advertise)
	addresses, err := net.DefaultResolver.LookupHost(ctx, name)
	if err != nil {
		return finding(Warn, "%v", err).withFix("make sure that peers can resolve %s, or advertise an IP address", name)
	}
	return finding(Pass, "peers will dial %s", strings.Join(addresses, " or "))
}

// hostOf takes host or host:port.
func hostOf(address string) string {
	if name, _, err := net.SplitHostPort(address); err == nil {
		return name
	}
	return strings.Trim(address, "[]")
}
