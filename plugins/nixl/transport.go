package nixl

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
	"github.com/kvhaul/kvhaul/sdk"
)

// progressEvery is how often the reader gets to finish closing its connections.
const progressEvery = 250 * time.Millisecond

type transport struct {
	options options
	log     hclog.Logger
	ucx     *ucxLog
	lib     *capi.Library
	version string // of NIXL

	// Peers read from source, which needs a progress thread to answer them. Our
	// own reads have an agent with none: in NIXL 1.4 that thread frees a dead
	// peer's endpoint even while a post uses it, which crashes all peers' reads.
	source, reader *capi.Agent
	closing        chan struct{}
	progressing    sync.WaitGroup

	self    address
	encoded []byte
	// scratch takes the byte that a dial reads. It is not part of the arena, so
	// a dial that is given up needs no fence, and it is never unmapped.
	scratch capi.Span

	oneWorker   bool
	cancelGrace time.Duration
	driving     sync.Mutex

	mu    sync.Mutex
	peers map[string]*peer // by agent name

	failedLoads int                   // guarded by mu
	loaded      map[string]bool       // likewise; see checkCanLoad
	spent       atomic.Pointer[error] // why only a new process can go on
}

// Plugin returns the plugin for [sdk.Serve].
func Plugin() sdk.Plugin {
	return sdk.Plugin{Name: "nixl", Version: "1.0.0", AnyRegion: true, Open: openTransport}
}

// openTransport loads NIXL, registers the regions and serves them. It configures
// UCX through the environment, which UCX reads once, so a process calls it once.
func openTransport(ctx context.Context, env sdk.Env) (sdk.Transport, error) {
	o, err := decodeOptions(env.Options)
	if err != nil {
		return nil, err
	}
	t := &transport{options: o, oneWorker: o.oneWorker(), cancelGrace: cancelGrace, log: env.Logger, closing: make(chan struct{})}
	t.peers, t.loaded = map[string]*peer{}, map[string]bool{}
	if err := t.load(env.BindHost); err != nil {
		return nil, err
	}
	// NIXL refuses new metadata under a name that it knows, so each start has its own.
	t.self = address{Agent: "kvhaul-" + rand.Text(), Backend: o.Backend}
	if err := t.start(ctx, env.Regions); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *transport) load(bindHost string) error {
	env, err := ucxEnvironment(t.options, bindHost, os.DirFS("/"), os.Getenv)
	if err != nil {
		return err
	}
	if t.ucx, err = newUCXLog(t.log); err != nil {
		return err
	}
	env["UCX_LOG_FILE"] = t.ucx.path()
	for name, value := range env {
		if err := os.Setenv(name, value); err != nil {
			return fmt.Errorf("setting %s: %w", name, err)
		}
	}
	if t.lib, err = loadLibrary(t.options.Library); err != nil {
		return err
	}
	if t.version, err = checkVersion(t.lib.Path); err != nil && !t.options.AnyVersion {
		return err
	}
	if t.version == "" {
		t.version = "of an unknown version"
		t.log.Warn("this build of NIXL does not show its version, so its C API is unchecked", "known", strings.Join(knownVersions, ", "))
	}
	return nil
}

func (t *transport) start(ctx context.Context, regions []sdk.Region) error {
	scratch, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("mapping a page: %w", err)
	}
	t.scratch = capi.SpanOf(scratch)
	var spans []capi.Span
	for _, r := range regions {
		span := capi.SpanOf(r.Data)
		spans, t.self.Regions = append(spans, span), append(t.self.Regions, region(span))
	}
	if t.source, err = t.newAgent(t.self.Agent, t.options.progressIdle(), spans); err != nil {
		return err
	}
	if t.reader, err = t.newAgent(t.self.Agent+"-reader", capi.NoThread, append(spans, t.scratch)); err != nil {
		return err
	}
	t.progressing.Go(t.progressLoop)
	if t.self.Metadata, err = t.source.Metadata(); err != nil {
		return fmt.Errorf("NIXL's %s backend cannot be read by peers: %w", t.options.Backend, t.explain(err))
	}
	if t.encoded, err = t.self.marshal(); err != nil {
		return err
	}
	t.readLog()
	if t.options.RequireRDMA {
		// UCX has only RDMA transports now, so a read from ourselves goes through a device.
		self, err := t.Dial(ctx, t.encoded)
		if err != nil {
			return fmt.Errorf("trying RDMA with a read from this plugin itself: %w", err)
		}
		return self.Close()
	}
	return nil
}

func (t *transport) newAgent(name string, idle time.Duration, memory []capi.Span) (*capi.Agent, error) {
	agent, err := t.lib.NewAgent(name, idle)
	if err != nil {
		return nil, fmt.Errorf("creating a NIXL agent with %s: %w", t.lib.Path, err)
	}
	if err := t.startBackend(agent); err != nil {
		return nil, errors.Join(err, agent.Close())
	}
	if err := agent.Register(memory...); err != nil {
		err = fmt.Errorf("registering the arena with NIXL (RDMA pins it twice for each device, so check ulimit -l): %w", t.explain(err))
		return nil, errors.Join(err, agent.Close())
	}
	return agent, nil
}

// progressLoop calls Progress on the reader, which has no progress thread. NIXL's
// locking keeps that call from overlapping a post. It also unloads the peers that have settled.
func (t *transport) progressLoop() {
	tick := time.NewTicker(progressEvery)
	defer tick.Stop()
	for moves := true; ; {
		select {
		case <-t.closing:
			return
		case <-tick.C:
		}
		t.mu.Lock()
		for _, p := range t.peers {
			t.unloadIfDue(p)
		}
		t.mu.Unlock()
		if moves {
			err := t.reader.Progress()
			if moves = err == nil; !moves {
				t.log.Debug("the backend moves only during reads", "error", err)
			}
		}
	}
}

// readLog takes in all that UCX has logged so far.
func (t *transport) readLog() {
	t.lib.FlushLogs()
	t.ucx.catchUp()
}

// explain adds UCX's latest warnings to an error of NIXL's, which never carries a
// reason.
func (t *transport) explain(err error) error {
	t.readLog()
	if warnings := t.ucx.takeWarnings(); len(warnings) > 0 {
		return fmt.Errorf("%w; UCX said: %s", err, strings.Join(warnings, "; "))
	}
	return err
}

func (t *transport) Address() []byte { return t.encoded }

func (t *transport) Limits() sdk.Limits { return sdk.Limits{Parallel: t.options.Parallel} }

func (t *transport) Describe() string {
	how := "has read from no peer yet"
	if routes := t.ucx.seenRoutes(); len(routes) > 0 {
		how = "reads over " + describeRoutes(routes)
	} else if t.options.Backend != backendUCX {
		how = "does not say what carries its data"
	}
	return fmt.Sprintf("%s %s; NIXL %s is %s", t.options.Backend, how, t.version, t.lib.Path)
}

func (t *transport) Close() (err error) {
	close(t.closing)
	t.progressing.Wait()
	for _, agent := range []*capi.Agent{t.reader, t.source} {
		if agent != nil {
			err = errors.Join(err, agent.Close())
		}
	}
	return err
}
