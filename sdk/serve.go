package sdk

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/proofs"
)

// A Plugin describes a transport to [Serve].
type Plugin struct {
	// Name is the transport's name, as in the program's: kvhaul-plugin-NAME.
	Name    string
	Version string

	// LocalOnly declares that the transport is not meant to reach other machines. When its Dial returns
	// [ErrUnreachable], the host then takes the next transport without a warning.
	LocalOnly bool

	// AnyRegion declares that the transport serves all of [Env.Regions], and heeds [Plan.SrcRegion] and
	// [Plan.DstRegion]. It is then given a small extra region, through which the host tests paths with payload
	// while no request is at stake. Without it, the host can only dial, and has to risk a pull to learn more.
	AnyRegion bool

	// Open constructs the transport. It is called once, and ctx ends when it returns or the host
	// gives up. The operator sees its error, so that should say what to try.
	Open func(ctx context.Context, env Env) (Transport, error)
}

// Env is what a transport is constructed from.
type Env struct {
	// Regions is the memory to read from and into, by region number. The first is the engine's cache. See
	// also Plugin.AnyRegion.
	Regions []Region
	Options *Options

	// BindHost is the IP address to listen on, which may be a wildcard. AdvertiseHost is the name
	// or IP address under which peers reach this machine.
	BindHost, AdvertiseHost string

	// Logger writes to the host's log, under the plugin's name.
	Logger hclog.Logger
}

// Serve is a plugin's whole main. It does not return: the process exits when its host closes it
// or dies. The plugin must leave standard input alone, since its end is how that death shows.
//
// If the variable KVHAUL_PROFILE_DIR names a folder, the plugin leaves its CPU profile there, which
// is how `kvhaul bench --profile` sees into a vendor's plugin.
//
// Run with the arguments `--debug SOCKET`, as under a debugger, the plugin waits for a host to attach at that path.
func Serve(p Plugin) {
	stdout, given := os.Stdout, fromParent()
	if socket := debugSocket(os.Args[1:]); socket != "" {
		given = awaitHost(socket)
	}
	if os.Getenv(pluginpb.Handshake.MagicCookieKey) != pluginpb.Handshake.MagicCookieValue {
		fmt.Fprintf(os.Stderr, "This is the kvhaul transport plugin %q, version %s. A host starts it:\n"+
			"name it under transports in a config, or test it with `kvhaul conform %s`.\n"+
			"To run it under a debugger, give it the arguments --debug SOCKET.\n", p.Name, p.Version, os.Args[0])
		os.Exit(2)
	}
	signal.Ignore(syscall.SIGHUP) // `pkill -HUP kvhaul` reaches us too, and is meant to reload the host
	go func() {
		_, _ = io.Copy(io.Discard, given.stdin) // an error too means that the host is gone
		os.Exit(1)
	}()

	s := &server{
		plugin: p,
		log:    hclog.New(&hclog.LoggerOptions{Level: hclog.Debug, Output: os.Stderr, JSONFormat: true}),
		stdout: stdout, stderr: os.Stderr, descriptor: given.descriptor,
	}
	os.Stdout = given.stdout // go-plugin prints its handshake there
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: pluginpb.Handshake,
		Plugins:         pluginpb.Set(s),
		Logger:          hclog.New(&hclog.LoggerOptions{Level: hclog.Error, Output: os.Stderr}),
		GRPCServer: func(opts []grpc.ServerOption) *grpc.Server {
			return grpc.NewServer(append(opts,
				grpc.MaxRecvMsgSize(pluginpb.MaxCommand),
				grpc.StaticStreamWindowSize(pluginpb.Window),
				grpc.StaticConnWindowSize(pluginpb.Window))...)
		},
	})
	os.Exit(1) // go-plugin could not start, and has logged why
}

// spareProcs is how many more threads may run Go code than there are cores. Copies keep every
// core busy, and Go looks at the network only every 10 ms unless it has an idle thread to do it.
const spareProcs = 2

// server answers the host's two calls.
type server struct {
	pluginpb.UnimplementedPluginServer
	plugin         Plugin
	log            hclog.Logger
	stdout, stderr *os.File
	descriptor     func(named uint32) uintptr

	mu      sync.Mutex
	opened  bool
	session *session // set by Open, taken by Session
}

func (s *server) Open(ctx context.Context, req *pluginpb.OpenRequest) (*pluginpb.OpenResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.opened {
		return nil, errors.New("the plugin has been opened before")
	}
	s.opened = true

	// go-plugin reroutes these through gRPC, where a crashing plugin's last output would be lost.
	os.Stdout, os.Stderr = s.stdout, s.stderr

	regions, err := mapRegions(req.Regions, s.descriptor)
	if err != nil {
		return nil, err
	}
	response := &pluginpb.OpenResponse{Name: s.plugin.Name, Version: s.plugin.Version, LocalOnly: s.plugin.LocalOnly}
	if s.plugin.AnyRegion {
		region, err := newProbeRegion()
		if err != nil {
			return nil, err
		}
		regions, response.ProbeBytes = append(regions, region), uint64(len(region.Data))
	}
	proofs.Impostor.Store(req.Impostor)
	options := &Options{values: req.Options, portOffset: Port(req.PortOffset)}
	t, err := s.plugin.Open(ctx, Env{
		Regions: regions, Options: options, Logger: s.log,
		BindHost: req.BindHost, AdvertiseHost: req.AdvertiseHost,
	})
	if err != nil {
		// Pass on only the text. If the error wrapped a gRPC status, the host would take that for the state of its
		// connection to us.
		return nil, errors.New(err.Error())
	}
	if !options.decoded {
		if err := options.Decode(&struct{}{}); err != nil {
			return nil, errors.Join(err, t.Close())
		}
	}
	s.session = newSession(t, regions, s.log)
	s.session.strict = req.Strict
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + spareProcs)
	response.Address, response.Detail = t.Address(), s.session.describe()
	return response, nil
}

func (s *server) Session(stream pluginpb.Plugin_SessionServer) error {
	s.mu.Lock()
	session := s.session
	s.session = nil
	s.mu.Unlock()
	if session == nil {
		return errors.New("a session needs an open plugin, and there is only one")
	}
	stopProfile := startProfile(s.plugin.Name, s.log)
	err := session.run(stream)
	stopProfile()
	if err != nil {
		s.log.Error("closing the transport failed", "error", err)
		os.Exit(1)
	}
	os.Exit(0)
	return nil
}
