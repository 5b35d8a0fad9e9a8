package launch

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
)

func TestAFinishedPluginExitsByItself(t *testing.T) {
	leavesNothing(t)
	spec, _ := faultySpec(t, faulty.None)
	p := start(t, spec)
	p.Finish()
	receive(t, p.Exited())
	stop(t, p)
	require.Equal(t, "exit status 0", p.Cause())
}

func TestAPluginExitsWhenItsLifelineIsCut(t *testing.T) {
	t.Parallel()
	spec, _ := faultySpec(t, faulty.None)
	p := start(t, spec)
	p.CloseStdin()
	receive(t, p.Exited())
}

func TestAFrozenPluginIsStopped(t *testing.T) {
	leavesNothing(t)
	spec, _ := faultySpec(t, faulty.None)
	p := start(t, spec)
	require.NoError(t, syscall.Kill(p.PID(), syscall.SIGSTOP))
	eventually(t, "it did not freeze", func() bool { return procfs.Frozen(p.PID()) })
	for range 100 { // more than the socket and gRPC's window hold
		p.Send(&pluginpb.Command{Kind: &pluginpb.Command_Dial{Dial: &pluginpb.Dial{Address: make([]byte, 100<<10)}}})
	}
	stop(t, p)
	require.Equal(t, "signal SIGKILL", p.Cause())
}

func TestAChildDiesWithItsPlugin(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *Plugin){
		"stopped": func(*testing.T, *Plugin) {},
		"crashed": func(t *testing.T, p *Plugin) {
			require.NoError(t, syscall.Kill(p.PID(), syscall.SIGKILL))
			receive(t, p.Exited())
		},
	} {
		t.Run(name, func(t *testing.T) {
			leavesNothing(t)
			spec, _ := faultySpec(t, faulty.LeaveChild)
			p := start(t, spec)
			child := childOf(t, p.PID())
			end(t, p)
			stop(t, p)
			require.False(t, procfs.Runs(child), "the child outlived the fence")
		})
	}
}

func TestAHostThatInheritsOrphansReapsThem(t *testing.T) {
	leavesNothing(t)
	require.NoError(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	defer func() { require.NoError(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)) }()
	spec, _ := faultySpec(t, faulty.LeaveChild)
	p := start(t, spec)
	child := childOf(t, p.PID())
	stop(t, p)
	require.NotContains(t, procfs.Children(os.Getpid()), child)
}

func TestAnEscapedChildThatHoldsThePipesHidesNoDeath(t *testing.T) {
	leavesNothing(t)
	spec, _ := faultySpec(t, faulty.EscapedChild)
	p := start(t, spec)
	childOf(t, p.PID())
	require.NoError(t, syscall.Kill(p.PID(), syscall.SIGKILL))
	receive(t, p.Exited())
	_, err := p.Recv()
	require.Error(t, err)
	stop(t, p)
}

// childOf returns a process's only child, which is killed at the end of the test.
func childOf(t *testing.T, parent int) int {
	children := procfs.Children(parent)
	require.Len(t, children, 1)
	child, err := os.FindProcess(children[0]) // a handle, which cannot hit a later owner of the number
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = child.Kill() // it may be gone
		require.NoError(t, child.Release())
	})
	return children[0]
}

func TestAHugeReportEndsTheSession(t *testing.T) {
	t.Parallel()
	spec, _ := faultySpec(t, faulty.HugeMessage)
	p := start(t, spec)
	plan := &pluginpb.Plan{Runs: []uint64{0, 0, 8, 0}, Shapes: []*pluginpb.Shape{{}}, Length: 8}
	p.Send(&pluginpb.Command{Kind: &pluginpb.Command_Read{Read: &pluginpb.Read{Id: 1, Plan: plan}}})
	_, err := p.Recv()
	require.ErrorContains(t, err, "larger than max")
}

func TestAPluginOutlivesTheThreadThatStartedIt(t *testing.T) {
	t.Parallel()
	spec, _ := faultySpec(t, faulty.None)
	var p *Plugin
	var err error
	thread := make(chan int, 1)
	var launch func()
	launch = func() {
		runtime.LockOSThread() // and never unlocked, so the thread ends with the goroutine
		if syscall.Gettid() == os.Getpid() {
			// Go never ends the main thread. Keep it out of the way until another has been found.
			defer runtime.UnlockOSThread()
			found := make(chan struct{})
			go func() { launch(); close(found) }()
			<-found
			return
		}
		p, err = Start(t.Context(), spec)
		thread <- syscall.Gettid()
	}
	go launch()
	task := fmt.Sprintf("/proc/self/task/%d", receive(t, thread))
	require.NoError(t, err)
	defer stop(t, p)
	eventually(t, "the thread did not end", func() bool {
		_, err := os.Stat(task)
		return err != nil
	})
	require.False(t, p.Dying())
}

func TestAPluginThatWouldStayDiesWithItsHost(t *testing.T) {
	t.Parallel()
	program := faulty.New(t, "tcp", faulty.OutliveHost)
	host := exec.CommandContext(t.Context(), os.Args[0])
	host.Env = append(os.Environ(), hostVariable+"="+program.Path)
	for name, value := range program.Env {
		host.Env = append(host.Env, name+"="+value)
	}
	_, err := host.StdinPipe()
	require.NoError(t, err)
	out, err := host.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, host.Start())
	var pid int
	_, err = fmt.Fscanln(out, &pid)
	require.NoError(t, err)
	require.Equal(t, pid, childOf(t, host.Process.Pid))

	group, err := syscall.Getpgid(pid)
	require.NoError(t, err)
	require.Equal(t, pid, group, "a Ctrl-C meant for the host would reach the plugin")

	require.NoError(t, host.Process.Kill())
	require.Error(t, host.Wait())
	eventually(t, "the plugin outlived its host", func() bool { return !procfs.Runs(pid) })
}

// hostVariable names a plugin, and makes the test program its host.
const hostVariable = "LAUNCH_TEST_PLUGIN"

// actAsHost starts the plugin, prints its pid, and lives as long as its own standard input.
func actAsHost() {
	memory, err := arena.NewSparse(1 << 20)
	if err != nil {
		panic(err)
	}
	p, err := Start(context.Background(), Spec{
		Path: os.Getenv(hostVariable), Regions: []*arena.Arena{memory},
		BindHost: "127.0.0.1", AdvertiseHost: "127.0.0.1", Timeout: waitLimit,
	})
	if err != nil {
		panic(err)
	}
	fmt.Println(p.PID())
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}
