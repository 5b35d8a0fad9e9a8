// Package launch starts a plugin program, talks to it, and makes sure that it is gone afterwards.
//
// It assumes that the plugin may be buggy in any way, but not malicious: every wait has a timeout,
// and everything kept of what the plugin sends or prints has a size limit.
package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	pluginrunner "github.com/hashicorp/go-plugin/runner"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/outbox"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/tempdir"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// SecretVariable may hold the hosts' shared secret, which plugins are not given.
const SecretVariable = "KVHAUL_SECRET"

const (
	maxAddress    = 256 << 10
	maxProbeBytes = 4 << 20 // a plugin may have more, which goes unused
)

// Spec says what to start.
type Spec struct {
	Name, Path string // as for Find
	SHA256     string
	Env        map[string]string // on top of this process's
	Options    map[string]string
	PortOffset int // the plugin adds it to the ports among its options

	Regions                 []*arena.Arena
	BindHost, AdvertiseHost string
	TempDirs                []string // for its socket, if none of the usual ones can be written
	Strict, Impostor        bool     // for the conformance suite

	Timeout time.Duration    // from the launch to the plugin's answer to Open
	Log     *safelog.Limiter // gets what the plugin prints; nil drops it
}

// A Plugin is a running plugin process with an open session. Stop must be called on it in the
// end, also after it has died.
type Plugin struct {
	// What the plugin said of itself, made safe to print.
	Name, Version, Detail string
	Address               []byte
	LocalOnly             bool
	ProbeBytes            int

	folder        tempdir.Held // for the socket, until we have connected
	runner        *runner
	client        *plugin.Client
	conn          *grpc.ClientConn
	session       pluginpb.Plugin_SessionClient
	commands      *outbox.Outbox[*pluginpb.Command]
	cancelSession context.CancelFunc
	running       sync.WaitGroup

	stop    sync.Once
	stopErr error
	stopped chan struct{}
}

// Start launches a plugin and opens it. If it fails, no process is left.
func Start(ctx context.Context, spec Spec) (*Plugin, error) {
	launch, cancel := context.WithTimeout(ctx, spec.Timeout)
	defer cancel()
	path, err := locate(launch, spec)
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	if spec.Log == nil {
		spec.Log = safelog.NewLimiter(hclog.NewNullLogger())
	}
	folder, err := tempdir.Hold(spec.TempDirs...)
	if err != nil {
		return nil, err
	}
	defer folder.Remove()
	p := &Plugin{
		folder:   folder,
		runner:   &runner{path: path, spec: spec, output: &output{log: spec.Log}},
		commands: outbox.New[*pluginpb.Command](),
		stopped:  make(chan struct{}),
	}

	err = p.open(launch)
	if err == nil {
		return p, nil
	}
	late := launch.Err() != nil || status.Code(err) == codes.DeadlineExceeded
	if status.Code(err) == codes.Unavailable {
		p.awaitExit(launch) // it is probably dying, and SIGKILL would hide how
	}
	stopErr := p.Stop()
	if ctx.Err() != nil {
		return nil, errors.Join(ctx.Err(), stopErr)
	}
	return nil, errors.Join(p.startError(err, late), stopErr)
}

func (p *Plugin) open(ctx context.Context) error {
	r := p.runner
	p.client = plugin.NewClient(&plugin.ClientConfig{
		HandshakeConfig:  pluginpb.Handshake,
		Plugins:          pluginpb.Set(nil),
		AllowedProtocols: []plugin.Protocol{plugin.ProtocolGRPC},
		Logger:           hclog.NewNullLogger(),
		SkipHostEnv:      true,
		UnixSocketConfig: &plugin.UnixSocketConfig{TempDir: p.folder.Path},
		GRPCDialOptions: []grpc.DialOption{
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(pluginpb.MaxReport)),
			grpc.WithMaxHeaderListSize(pluginpb.MaxReport),
			grpc.WithStaticStreamWindowSize(pluginpb.Window),
			grpc.WithStaticConnWindowSize(pluginpb.Window),
		},
		RunnerFunc: func(_ hclog.Logger, cmd *exec.Cmd, dir string) (pluginrunner.Runner, error) {
			r.prepare(cmd, dir)
			return runnerAdapter{r, ctx, p.stopped}, nil
		},
	})
	if _, err := p.client.Start(); err != nil {
		return err
	}

	// go-plugin connects with no deadline, so we enforce ours by killing the plugin.
	disarm := context.AfterFunc(ctx, r.process.kill)
	defer disarm()
	protocol, err := p.client.Client()
	if err != nil {
		return err
	}
	// Client has dialed the socket, and nothing dials it again. Open may be slow, and if we are
	// killed meanwhile no file should stay behind.
	p.folder.Remove()
	p.conn = protocol.(*plugin.GRPCClient).Conn
	service, err := protocol.Dispense(pluginpb.SetKey)
	if err != nil {
		return err
	}
	if err := p.openSession(ctx, service.(pluginpb.PluginClient)); err != nil {
		return err
	}
	if !disarm() {
		return ctx.Err()
	}
	return nil
}

// openSession calls Open and starts the session.
func (p *Plugin) openSession(ctx context.Context, service pluginpb.PluginClient) error {
	spec := p.runner.spec
	req := &pluginpb.OpenRequest{
		Options: spec.Options, PortOffset: uint32(spec.PortOffset), BindHost: spec.BindHost, AdvertiseHost: spec.AdvertiseHost, Strict: spec.Strict,
		Impostor: spec.Impostor,
	}
	for i, region := range spec.Regions {
		req.Regions = append(req.Regions, &pluginpb.Region{
			Kind: pluginpb.Region_KIND_HOST, Size: uint64(len(region.Data)), Fd: uint32(firstRegionFD + i),
		})
	}
	opened, err := service.Open(ctx, req)
	if err != nil {
		return err
	}
	if len(opened.Address) > maxAddress {
		return fmt.Errorf("its address has %d bytes, and the limit is %d", len(opened.Address), maxAddress)
	}
	p.Name, p.Version, p.Detail = safelog.Text(opened.Name), safelog.Text(opened.Version), safelog.Text(opened.Detail)
	p.Address, p.LocalOnly = opened.Address, opened.LocalOnly
	p.ProbeBytes = int(min(opened.ProbeBytes, maxProbeBytes))

	sessionCtx, cancelSession := context.WithCancel(context.Background())
	p.cancelSession = cancelSession
	if p.session, err = service.Session(sessionCtx); err != nil {
		return err
	}
	p.running.Go(func() {
		if p.commands.Run(sessionCtx, p.session.Send) == nil {
			_ = p.session.CloseSend() // it always returns nil
		}
	})
	p.running.Go(func() {
		// A child that inherited the socket would hide the plugin's death from Recv.
		select {
		case <-p.Exited():
			cancelSession()
		case <-sessionCtx.Done():
		}
	})
	return nil
}

// startError explains why a start failed. The plugin has been stopped.
func (p *Plugin) startError(err error, late bool) error {
	r := p.runner
	answer, answered := status.FromError(err)
	switch {
	case errors.Is(err, errExitedEarly):
		return fmt.Errorf("%s exited before its handshake, so it is broken or not a kvhaul plugin: %s", r.path, p.Cause())
	case errors.Is(err, errNoHandshake):
		return errors.New(r.output.explain(
			fmt.Sprintf("%s gave no handshake within %s, so it hangs or is not a kvhaul plugin", r.path, r.spec.Timeout)))
	case late:
		return errors.New(r.output.explain(
			fmt.Sprintf("%s hung after its handshake: it did not open within %s", r.path, r.spec.Timeout)))
	case answer.Code() == codes.Unavailable:
		return fmt.Errorf("%s went away while it was opening: %s", r.path, p.Cause())
	case answer.Code() == codes.Unimplemented:
		return fmt.Errorf("%s is a go-plugin program but not a kvhaul plugin", r.path)
	case answered:
		return errors.New(safelog.Text(answer.Message()))
	}
	return errors.New(safelog.Text(err.Error()))
}

// InUse reports whether a start failed because something else has the plugin's port or device. Only
// the text of a plugin's error reaches us.
func InUse(err error) bool {
	return err != nil && (strings.Contains(err.Error(), syscall.EADDRINUSE.Error()) || strings.Contains(err.Error(), syscall.EBUSY.Error()))
}

// PID returns the plugin's process id, which is also its process group's unless we have attached to it.
func (p *Plugin) PID() int { return p.runner.process.id() }

// Send queues a command and returns at once. Commands arrive in order.
func (p *Plugin) Send(c *pluginpb.Command) { p.commands.Put(c) }

// Recv returns the next report. One goroutine at a time may call it. An error ends the session,
// but says nothing of whether the plugin still writes: only Stop settles that.
func (p *Plugin) Recv() (*pluginpb.Report, error) { return p.session.Recv() }

// Exited is closed when the plugin's first process has ended.
func (p *Plugin) Exited() <-chan struct{} { return p.runner.process.ended() }

// Dying waits a moment for a plugin whose session broke to end by itself, and reports whether it did.
func (p *Plugin) Dying() bool { return p.awaitExit(context.Background()) }

func (p *Plugin) awaitExit(ctx context.Context) bool {
	select {
	case <-p.Exited():
		return true
	case <-ctx.Done():
	case <-time.After(500 * time.Millisecond):
	}
	return false
}

// Kill sends SIGKILL to the plugin's process group and returns at once.
func (p *Plugin) Kill() { p.runner.process.kill() }

// CloseStdin closes the plugin's standard input. That simulates the death of its host where the
// kernel's parent-death signal does not reach the plugin.
func (p *Plugin) CloseStdin() { p.runner.pipes[0].Close() }

// Finish ends the session, which asks the plugin to clean up and exit.
func (p *Plugin) Finish() { p.commands.Close() }

// Stop is the fence: it kills the plugin's process group, waits until no process of it runs, and
// frees all that the launch holds. After a nil error nothing of the plugin writes any more. The
// only other is ErrUnfenced. It may be called again, from any goroutine.
func (p *Plugin) Stop() error {
	p.stop.Do(func() {
		p.stopErr = p.runner.stop()
		close(p.stopped)
		if p.cancelSession != nil {
			p.cancelSession()
		}
		p.running.Wait()
		if p.conn != nil {
			p.conn.Close() // so that go-plugin's shutdown call fails at once, even if a child holds the socket
		}
		// This only ends go-plugin's goroutines. One of them first syncs our standard error, and a
		// fence must not wait for the log's disk.
		go p.client.Kill()
	})
	return p.stopErr
}

// Cause says how the plugin ended: the signal, the panic, or its exit status and last output.
// It is complete after Stop.
func (p *Plugin) Cause() string { return p.runner.output.explain(p.runner.process.exitStatus()) }
