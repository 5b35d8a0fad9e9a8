package host

// To add a config key:
//  1. Add a field with a yaml tag below. LoadConfig finds it by the tag, if it is a string, bool,
//     int or duration, or a list or struct of those. Cache and Group are in cache.go.
//  2. Give it its default in withDefaults, and its limits in check (validate.go). withDefaults also
//     runs before a file is read, so a default that depends on another key belongs in Open.
//  3. Pass it on in settings or, if a reload cannot change it, refuse that in checkFixed (reload.go), or in
//     internal/sidecar if it is the sidecar's, and keep it out of an overlay (LoadConfig).
//     If it goes to core.Settings, set it too where the ledger's tests and the simulation build one.
//  4. Describe it in docs/config.md and internal/tools/cli/init.yaml.tmpl, and add it to load_test.go.

import (
	"cmp"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/host/internal/config"
)

// Config says what a host holds and how it reaches its peers. A zero field takes its default.
// The tags are the keys of a config file.
type Config struct {
	// Name appears in logs and in peers' errors. The default is the machine's host name.
	Name string `yaml:"name"`
	// Listen is the side channel's host:port, by default 127.0.0.1:5600. Port 0 picks a free one.
	Listen string `yaml:"listen"`
	// Advertise is the address in tickets, as host or host:port. The default is the bound one.
	Advertise string `yaml:"advertise"`

	// The secret that all hosts share is Secret, or else the contents of SecretFile, or else the
	// variable KVHAUL_SECRET. It has 16 bytes or more. A host with none stays on loopback.
	Secret     string `yaml:"-"`
	SecretFile string `yaml:"secret_file"`
	// OtherSecretFiles hold secrets that are accepted from peers too, during a rotation.
	OtherSecretFiles []string `yaml:"other_secret_files"`
	// AllowedNetworks lists the prefixes, such as 10.0.0.0/8, that tickets may point into.
	// If it is empty they may point anywhere.
	AllowedNetworks []string `yaml:"allowed_networks"`

	Cache Cache `yaml:"cache"`
	// Transports are in order of preference. The default is shm, then tcp.
	Transports []Transport `yaml:"transports"`
	Timeouts   Timeouts    `yaml:"timeouts"`
	// Attempts is how often a read is tried when it fails or a plugin crashes under it. The default is 1.
	Attempts int `yaml:"attempts"`
	// Checksum has both sides' CRC-32C compared before a pull ends ok. Either side may ask for it.
	Checksum bool `yaml:"checksum"`

	// These three are for a config that a program writes, as an engine does for each
	// of its workers. [LoadConfig] reads OverlayFile last, and its keys win; it may have those that
	// [Host.Reload] can change. PortOffset is added to the plugins' fixed ports: see sdk.Port.
	// TransportDefaults hold for whichever transports the config or its overlay lists.
	OverlayFile       string             `yaml:"overlay_file"`
	PortOffset        int                `yaml:"port_offset"`
	TransportDefaults []TransportDefault `yaml:"transport_defaults"`

	// Socket, Metrics and Log are for `kvhaul serve`: the path of its API, by default kvhaul.sock; the
	// host:port of its metrics and probes; how it logs. Open uses only Socket's folder, for a moment at
	// each start of a plugin, and only if no temporary folder can be written.
	Socket  string `yaml:"socket"`
	Metrics string `yaml:"metrics"`
	Log     Log    `yaml:"log"`

	// Logger gets the host's lines and its plugins'. The default is hclog.Default. If it blocks,
	// lines are dropped and counted, and only Close waits for it, for up to a second.
	Logger hclog.Logger `yaml:"-"`
}

// Transport is one plugin.
type Transport struct {
	// Name is what peers match transports by. Its program is kvhaul-plugin-NAME.
	Name string `yaml:"name"`
	// Path is the program or its folder. Without it the program is looked for beside the running
	// one, then on PATH.
	Path string `yaml:"path"`
	// SHA256, in hex, is checked at every start of the program.
	SHA256 string `yaml:"sha256"`
	// Optional lets the host open even if the plugin cannot start. It keeps trying.
	Optional bool `yaml:"optional"`
	// Env is added to the plugin's environment.
	Env map[string]string `yaml:"env"`
	// Options are the plugin's own. A list is written "a,b", and a map as a JSON object of strings.
	Options map[string]string `yaml:"options"`
}

// A TransportDefault gives the transport of that name the options that it does not set itself.
type TransportDefault struct {
	Name    string            `yaml:"name"`
	Options map[string]string `yaml:"options"`
}

// Timeouts bound every wait.
type Timeouts struct {
	Start time.Duration `yaml:"start"` // for a plugin to start: 10 s
	Pull  time.Duration `yaml:"pull"`  // for a pull that names no timeout: 30 s
	Hold  time.Duration `yaml:"hold"`  // for a hold that names no timeout: 10 min
	Stall time.Duration `yaml:"stall"` // for a sign of life from a plugin or a peer, and for a dial: 5 s
	Lease time.Duration `yaml:"lease"` // for an offer that nobody renews: 30 s
	Drain time.Duration `yaml:"drain"` // for live requests when the host closes: 10 s
}

// Log is how `kvhaul serve` logs.
type Log struct {
	Level  string `yaml:"level"`  // debug, info (the default), warn or error
	Format string `yaml:"format"` // text (the default) or json
}

// LoadConfig reads a YAML or JSON file and returns its config with the defaults filled in.
// The error joins a [*ConfigError] for everything that is wrong, in the order of the file.
func LoadConfig(path string) (Config, error) {
	c, found := config.Load(path, Config{}, Config.withDefaults, Config.checkWithHints)
	if found == nil && c.OverlayFile != "" {
		path = c.OverlayFile
		c, found = config.Load(path, c, Config.withDefaults, Config.checkWithHints,
			"cache", "listen", "advertise", "socket", "metrics", "overlay_file", "port_offset", "transport_defaults")
	}
	return c, problems(found).errIn(path)
}

// withDefaults returns c with its zero fields filled in and its names in lower case.
func (c Config) withDefaults() Config {
	if c.Name == "" {
		c.Name, _ = os.Hostname() // a host works without a name
	}
	c.Listen = cmp.Or(c.Listen, "127.0.0.1:5600")
	c.Socket = cmp.Or(c.Socket, "kvhaul.sock")
	c.Attempts = cmp.Or(c.Attempts, 1)
	c.Cache = c.Cache.withDefaults()
	c.Log = Log{Level: strings.ToLower(cmp.Or(c.Log.Level, "info")), Format: strings.ToLower(cmp.Or(c.Log.Format, "text"))}

	c.Transports = slices.Clone(c.Transports)
	if len(c.Transports) == 0 {
		c.Transports = []Transport{{Name: "shm"}, {Name: "tcp"}}
	}
	for i := range c.Transports {
		t := &c.Transports[i]
		t.Name = strings.ToLower(t.Name)
		for _, d := range c.TransportDefaults {
			if strings.EqualFold(d.Name, t.Name) && len(d.Options) > 0 {
				options := maps.Clone(d.Options)
				maps.Copy(options, t.Options)
				t.Options = options
			}
		}
	}

	t := &c.Timeouts
	t.Start = cmp.Or(t.Start, 10*time.Second)
	t.Pull = cmp.Or(t.Pull, 30*time.Second)
	t.Hold = cmp.Or(t.Hold, 10*time.Minute)
	t.Stall = cmp.Or(t.Stall, 5*time.Second)
	t.Lease = cmp.Or(t.Lease, 30*time.Second)
	t.Drain = cmp.Or(t.Drain, 10*time.Second)
	return c
}
