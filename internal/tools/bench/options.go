package bench

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/models"
)

// Options describe a run. Each field has the meaning of the flag of `kvhaul bench` that is named
// after it, and errors speak of those flags.
type Options struct {
	Model              models.Model
	TP                 int
	Producer, Consumer Side
	Checksum           bool

	// Requests are what is moved, in order.
	Requests    []Request
	Concurrency int
	Peers       int
	SmallPulls  bool
	Restarts    int
	// ArenaBytes is the most that all of one side's hosts hold. Zero suits it to the requests.
	ArenaBytes int

	// Limit is LimitCopy or LimitTCP, or empty to go by the transport.
	Limit string

	// Connect is the address of a running producer. Without one, Command is run to start it, and
	// must call ServeParent.
	Connect string
	Command []string
	Local

	// Progress, if not nil, is told how many of the run's bytes have been moved.
	Progress func(done, total int)
}

// Local is what each side sets for itself, because it names files and programs of its machine.
type Local struct {
	// Path is the plugin's program or folder, if it is not found by name. Start is its time to start.
	Path  string
	Start time.Duration

	PluginOptions, PluginEnv []Setting
	Secret                   string
	// Profile is a folder for the CPU profiles of this process and its plugins.
	Profile string
	Log     io.Writer
}

// A Setting is for the plugin of one transport, or of every transport if none is named.
type Setting struct{ Transport, Key, Value string }

func (l Local) plugin(name string) host.Transport {
	pick := func(settings []Setting) map[string]string {
		picked := map[string]string{}
		for _, s := range settings {
			if s.Transport == "" || s.Transport == name {
				picked[s.Key] = s.Value
			}
		}
		return picked
	}
	t := host.Transport{Name: name, Path: l.Path, Options: pick(l.PluginOptions), Env: pick(l.PluginEnv)}
	if l.Profile != "" {
		t.Env["KVHAUL_PROFILE_DIR"] = l.Profile
	}
	return t
}

// A Side is how one engine lays out its cache.
type Side struct {
	TP        int      `json:"tp"`
	BlockSize int      `json:"block_size"`
	Order     []string `json:"order"`
}

// A Request is the tokens from Skip up to Tokens.
type Request struct{ Skip, Tokens int }

// The kinds of limit that a transport can be compared with.
const (
	LimitCopy = "copy"
	LimitTCP  = "tcp"
)

// MaxTokens and MaxRequests bound a run, far above any real one.
const (
	MaxTokens   = 1 << 24
	MaxRequests = 1 << 20
)

// Check returns an error unless the options describe a run that can be made.
func (o Options) Check() error {
	_, err := newSetup(o)
	return err
}

func (o Options) checkRanges() error {
	within := func(flag string, value, least, most int) error {
		if value < least || value > most {
			return fmt.Errorf("--%s is %d, and must be from %d to %d", flag, value, least, most)
		}
		return nil
	}
	err := cmp.Or(
		within("tp", o.TP, 1, 64),
		within("producer-tp", o.Producer.TP, 1, 64),
		within("consumer-tp", o.Consumer.TP, 1, 64),
		within("producer-block-size", o.Producer.BlockSize, 1, 1<<16),
		within("consumer-block-size", o.Consumer.BlockSize, 1, 1<<16),
		within("requests", len(o.Requests), 1, MaxRequests),
		within("peers", o.Peers, 1, maxHosts/max(o.Producer.TP, 1)),
		within("concurrency", o.Concurrency, o.Peers, maxRoundParts),
		within("restarts", o.Restarts, 0, 100),
	)
	switch {
	case err != nil:
		return err
	case o.TP > 1 && (o.Producer.TP > 1 || o.Consumer.TP > 1):
		return errors.New("--tp runs one rank of each side, and --producer-tp and --consumer-tp run them all: use one or the other")
	case o.Limit != "" && o.Limit != LimitCopy && o.Limit != LimitTCP:
		return fmt.Errorf("--limit is %q, and must be %s or %s", o.Limit, LimitCopy, LimitTCP)
	}
	for _, g := range groups(o.Model) {
		if g.KVHeads%o.TP != 0 && o.TP%g.KVHeads != 0 {
			return fmt.Errorf("--tp is %d, and must divide the %d KV heads of %s or be a multiple of them", o.TP, g.KVHeads, o.Model.Name)
		}
	}
	return nil
}
