package host

import (
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/config"
	"github.com/kvhaul/kvhaul/internal/text/spelling"
)

const (
	maxTransports = 16
	// minTimeout keeps the pings and renewals that are paced by a timeout from spinning.
	minTimeout = 10 * time.Millisecond
)

var transportName = regexp.MustCompile(`^[a-z0-9][a-z0-9_.-]{0,63}$`)

// Validate returns what [Open] would find wrong with c, as joined [*ConfigError] values, or nil.
// Zero fields count as their defaults. It judges by c alone: it does not read SecretFile or the
// environment, look for plugins or listen, so Open can still fail.
func (c Config) Validate() error {
	var secretErr error
	if c.Secret != "" {
		_, secretErr = c.secret()
	}
	return errors.Join(c.withDefaults().check().err(), secretErr)
}

// A ConfigError is one thing wrong with a config. Several come joined by [errors.Join].
type ConfigError struct {
	// File and Line are set when the config came from a file.
	File string
	Line int
	// Key is the path to the value, such as cache.dtype or transports[1].name.
	Key     string
	Message string
}

func (e *ConfigError) Error() string {
	text := strings.TrimSpace(e.Key + " " + e.Message)
	switch {
	case e.Line > 0:
		return fmt.Sprintf("%s:%d: %s", e.File, e.Line, text)
	case e.File != "":
		return e.File + ": " + text
	}
	return text
}

// problems collects everything that is wrong, so that one round of edits can fix it.
type problems []config.Problem

func (p *problems) add(key, format string, args ...any) {
	*p = append(*p, config.Problem{Key: key, Message: fmt.Sprintf(format, args...)})
}

func (p problems) err() error { return p.errIn("") }

func (p problems) errIn(file string) error {
	errs := make([]error, len(p))
	for i, e := range p {
		errs[i] = &ConfigError{File: file, Line: e.Line, Key: e.Key, Message: e.Message}
	}
	return errors.Join(errs...)
}

// checkWithHints is check for a config that was typed: it suggests a spelling for an unknown dtype.
func (c Config) checkWithHints() []config.Problem {
	found := c.check()
	dtypes := map[string]string{"cache.dtype": c.Cache.DType}
	for i, g := range c.Cache.Groups {
		dtypes[fmt.Sprintf("cache.groups[%d].dtype", i)] = g.DType
	}
	for i, p := range found {
		if _, choices, ok := strings.Cut(p.Message, "one of "); ok && dtypes[p.Key] != "" {
			if nearest := spelling.Nearest(dtypes[p.Key], strings.Split(choices, ", ")); nearest != "" {
				found[i].Message += ": did you mean " + nearest + "?"
			}
		}
	}
	return found
}

// check returns what is wrong with a config that has its defaults, judging by the config alone.
func (c Config) check() (p problems) {
	_, p = c.Cache.geometry()
	c.checkNetwork(&p)
	c.checkTransports(&p)

	t := c.Timeouts
	for _, d := range []struct {
		key          string
		value, least time.Duration
	}{
		{"start", t.Start, minTimeout}, {"pull", t.Pull, 0}, {"hold", t.Hold, 0},
		{"stall", t.Stall, minTimeout}, {"lease", t.Lease, minTimeout}, {"drain", t.Drain, 0},
	} {
		if d.value < d.least || d.value > maxTimeout {
			p.add("timeouts."+d.key, "is %s, and must be from %s to %s", d.value, d.least, maxTimeout)
		}
	}
	if c.PortOffset < 0 || c.PortOffset > math.MaxUint16 {
		p.add("port_offset", "is %d, and must be from 0 to %d", c.PortOffset, math.MaxUint16)
	}
	if len(c.OtherSecretFiles) > maxOtherSecrets {
		p.add("other_secret_files", "has %d entries, and the limit is %d", len(c.OtherSecretFiles), maxOtherSecrets)
	}
	if c.Attempts < 1 {
		p.add("attempts", "is %d, and must be at least 1", c.Attempts)
	}
	if !slices.Contains([]string{"debug", "info", "warn", "error"}, c.Log.Level) {
		p.add("log.level", "is %q, and must be debug, info, warn or error", c.Log.Level)
	}
	if c.Log.Format != "text" && c.Log.Format != "json" {
		p.add("log.format", "is %q, and must be text or json", c.Log.Format)
	}
	return p
}

func (c Config) checkNetwork(p *problems) {
	if host, _, err := splitAddress(c.Listen); err != nil {
		p.add("listen", "is %q, and must be host:port, such as 127.0.0.1:5600 or [::1]:5600", c.Listen)
	} else if wildcard(host) && c.Advertise == "" {
		p.add("listen", "is the wildcard %q, which peers cannot dial: set advertise to this machine's name or address", c.Listen)
	}
	if host, _, err := splitAddress(c.advertised(1)); c.Advertise != "" && (err != nil || wildcard(host)) {
		p.add("advertise", "is %q, and must be a host or host:port that peers can dial", c.Advertise)
	}
	if _, _, err := splitAddress(c.Metrics); c.Metrics != "" && err != nil {
		p.add("metrics", "is %q, and must be host:port, such as 127.0.0.1:9600", c.Metrics)
	}
	for i, network := range c.AllowedNetworks {
		if _, err := netip.ParsePrefix(network); err != nil {
			p.add(fmt.Sprintf("allowed_networks[%d]", i), "is %q, and must be a prefix such as 10.0.0.0/8", network)
		}
	}
}

func (c Config) checkTransports(p *problems) {
	if len(c.Transports) > maxTransports {
		p.add("transports", "has %d entries, and the limit is %d", len(c.Transports), maxTransports)
	}
	for i, t := range c.Transports {
		key := fmt.Sprintf("transports[%d].", i)
		if !transportName.MatchString(t.Name) {
			p.add(key+"name", "is %q, and must be a name such as tcp; a program's place goes in path", t.Name)
		} else if slices.ContainsFunc(c.Transports[:i], func(o Transport) bool { return o.Name == t.Name }) {
			p.add(key+"name", "is %q for the second time", t.Name)
		}
		if sum, err := hex.DecodeString(t.SHA256); t.SHA256 != "" && (err != nil || len(sum) != 32) {
			p.add(key+"sha256", "must be 64 hex digits, as sha256sum prints them")
		}
	}
}

// advertised returns Advertise, with the bound port if it names none.
func (c Config) advertised(boundPort int) string {
	host, port, err := splitAddress(c.Advertise)
	if err != nil {
		host = strings.Trim(c.Advertise, "[]")
	}
	if port == 0 {
		port = boundPort
	}
	return net.JoinHostPort(host, strconv.Itoa(port))
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9_.-]{0,253}$`)

// splitAddress reads host:port, where the host is empty, a name or an IP address.
func splitAddress(address string) (host string, port int, err error) {
	host, digits, err := net.SplitHostPort(address)
	if err != nil {
		return "", 0, err
	}
	name := host
	if ip, err := netip.ParseAddr(host); err == nil {
		name = ip.Zone()
	}
	if !hostName.MatchString(name) {
		return "", 0, errors.New("the host is neither a name nor an IP address")
	}
	n, err := strconv.ParseUint(digits, 10, 16)
	return host, int(n), err
}

func wildcard(host string) bool {
	ip, err := netip.ParseAddr(host)
	return host == "" || err == nil && ip.IsUnspecified()
}
