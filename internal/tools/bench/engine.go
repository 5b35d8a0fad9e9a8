package bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/errgroup"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// waitTimeout bounds every wait. It is long enough for a whole round to cross a slow network.
const waitTimeout = 5 * time.Minute

// ErrStart wraps the error of a transport that could not be started, on either side.
var ErrStart = errors.New("it could not start")

// A rank is one host, and where its cache keeps things.
type rank struct {
	*host.Host
	layouts []*pattern.Layout // by group: the tokens, and then any states
}

// An engine is the ranks of one producer or consumer. They share block tables, as in a real one.
type engine struct {
	ranks []rank
	free  [][]int // each group's blocks that this round has not used, shuffled
}

// An engineSet is the engines of one process: the producer's or the consumer's.
type engineSet []*engine

// An EngineConfig describes one side's engines. The consumer decides it for both sides.
type EngineConfig struct {
	Transport string
	Cache     host.Cache
	Engines   int
	Checksum  bool
}

func openEngines(ctx context.Context, name, ip string, c EngineConfig, local Local) (h engineSet, err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, h.close())
		}
	}()
	for i := range c.Engines {
		e := &engine{}
		h = append(h, e)
		for c.Cache.TPRank = range c.Cache.TPSize {
			name := fmt.Sprintf("%s-%d.%d", name, i, c.Cache.TPRank)
			opened, err := host.Open(ctx, host.Config{
				Name: name, Listen: net.JoinHostPort(ip, "0"), Secret: local.Secret,
				Cache: c.Cache, Transports: []host.Transport{local.plugin(c.Transport)}, Checksum: c.Checksum,
				Timeouts: host.Timeouts{Start: local.Start, Pull: waitTimeout, Lease: waitTimeout},
				Logger:   hclog.New(&hclog.LoggerOptions{Name: name, Level: hclog.Error, Output: local.Log}),
			})
			if err != nil {
				return h, err
			}
			layouts, err := rig.Layouts(c.Cache, opened.Status().Groups)
			if e.ranks = append(e.ranks, rank{opened, layouts}); err != nil {
				return h, err
			}
		}
	}
	return h, nil
}

func (h engineSet) ranks() (all []rank) {
	for _, e := range h {
		all = append(all, e.ranks...)
	}
	return all
}

func (h engineSet) arenas() (all [][]byte) {
	for _, r := range h.ranks() {
		all = append(all, r.Arena())
	}
	return all
}

// plugin returns the state of r's only plugin.
func (r rank) plugin() host.TransportStatus { return r.Status().Transports[0] }

// restartPlugins kills every plugin, and waits until the hosts have replaced them.
func (h engineSet) restartPlugins(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for _, r := range h.ranks() {
		old := r.plugin()
		if old.PID == 0 {
			return fmt.Errorf("the %s plugin is %s: %s", old.Name, old.State, old.Detail)
		}
		if err := syscall.Kill(old.PID, syscall.SIGKILL); err != nil {
			return err
		}
		for now := old; now.PID == 0 || now.PID == old.PID; now = r.plugin() {
			select {
			case <-ctx.Done():
				return fmt.Errorf("waiting for the %s plugin to restart: %w", old.Name, ctx.Err())
			case <-time.After(2 * time.Millisecond):
			}
		}
	}
	return nil
}

// close does not wait for live requests: any that remain are left over from a failure.
func (h engineSet) close() error {
	now, cancel := context.WithCancel(context.Background())
	cancel()
	var closing errgroup.Group
	for _, r := range h.ranks() {
		closing.Go(func() error {
			r.Drain(now)
			return r.Close()
		})
	}
	return closing.Wait()
}

// shuffle starts a round, with every block free.
func (e *engine) shuffle() {
	e.free = nil
	for _, l := range e.ranks[0].layouts {
		e.free = append(e.free, rand.Perm(l.Blocks()))
	}
}

// A placement is a request's tokens in the first group, and in each of the others if it has a state.
type placement []pattern.Request

// place gives an order blocks of its own, and the contents that its seed picks.
func (e *engine) place(o Order) (p placement) {
	r := o.Request
	for i, l := range e.ranks[0].layouts {
		n := r.entries(l.BlockSize())
		blocks := append(slices.Repeat([]int{-1}, r.offered().Skip/l.BlockSize()), e.free[i][:n]...)
		e.free[i] = e.free[i][n:]
		p = append(p, pattern.Request{Seed: o.Seed, Blocks: blocks, SkipTokens: r.Skip, Tokens: r.Tokens})
		if r = (Request{Tokens: 1}); !o.State {
			break
		}
	}
	return p
}

// extents returns what an offer or a pull says of p: plain for a plain cache, and otherwise groups.
func (e *engine) extents(p placement) (plain host.Extent, groups map[string]host.Extent) {
	extent := func(r pattern.Request) host.Extent {
		return host.Extent{Blocks: r.Blocks, Tokens: r.Tokens, SkipTokens: r.SkipTokens}
	}
	layouts := e.ranks[0].layouts
	if len(layouts) == 1 {
		return extent(p[0]), nil
	}
	groups = map[string]host.Extent{}
	for i, r := range p {
		groups[layouts[i].Group()] = extent(r)
	}
	return plain, groups
}

// forEachChunk runs work in g for every rank and every chunk of p's tokens, to use all cores.
func (e *engine) forEachChunk(g *errgroup.Group, p placement, work func(*pattern.Layout, []byte, pattern.Request) error) {
	const chunkTokens = 512
	for _, k := range e.ranks {
		for i, r := range p {
			for skip := r.SkipTokens; skip < r.Tokens; skip += chunkTokens {
				some := r
				some.SkipTokens, some.Tokens = skip, min(skip+chunkTokens, r.Tokens)
				g.Go(func() error { return work(k.layouts[i], k.Arena(), some) })
			}
		}
	}
}

func newWorkerGroup() *errgroup.Group {
	var g errgroup.Group
	g.SetLimit(runtime.GOMAXPROCS(0))
	return &g
}
