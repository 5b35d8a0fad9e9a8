package nixl_test

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/plugins/nixl"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
)

var (
	needNIXL   = flag.Bool("need-nixl", false, "fail, and do not skip, where NIXL is not installed")
	pluginFlag = flag.String("plugin", "", "the plugin's `program`, instead of building it")
)

// roleVariable makes the test program play a part for another copy of itself.
const roleVariable = "KVHAUL_TEST_ROLE"

func TestMain(m *testing.M) {
	var err error
	switch os.Getenv(roleVariable) {
	case "":
		os.Exit(nixltest.Run(m))
	case "find":
		_, err = nixl.LoadLibrary("")
	case "producer":
		err = answer(new(producerSide))
	case "direct":
		err = answer(new(directSide))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func command(role string, env map[string]string) *exec.Cmd {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0")
	for name, value := range env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	return cmd
}

// findNIXL looks in a child, since loading UCX would take over this process's signals.
var findNIXL = sync.OnceValues(func() ([]byte, error) { return command("find", nil).CombinedOutput() })

// realNIXL skips the test unless the plugin will find NIXL by itself.
func realNIXL(t testing.TB) {
	t.Helper()
	if why, err := findNIXL(); err != nil && *needNIXL {
		t.Fatalf("this run needs the real NIXL: %s", why)
	} else if err != nil {
		t.Skipf("this test needs the real NIXL: %s", why)
	}
}

// A role is set up by the first message to a child, and then answers requests.
type role[Setup, Request any] interface {
	open(Setup) (any, error)
	handle(Request) (any, error)
}

// answer plays a role until standard input ends.
func answer[Setup, Request any](r role[Setup, Request]) error {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var setup Setup
	if err := in.Decode(&setup); err != nil {
		return err
	}
	reply, err := r.open(setup)
	for err == nil {
		var request Request
		if err = out.Encode(reply); err == nil {
			err = in.Decode(&request)
		}
		if err == nil {
			reply, err = r.handle(request)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// A child is the test's end of a process that plays a role.
type child struct {
	*os.Process
	in  *json.Encoder
	out *json.Decoder
}

func startChild(t testing.TB, role string, env map[string]string) child {
	t.Helper()
	cmd := command(role, env)
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		require.NoError(t, cmd.Process.Signal(syscall.SIGKILL))
		_ = cmd.Wait() // it reports the signal
	})
	return child{cmd.Process, json.NewEncoder(in), json.NewDecoder(out)}
}

func (c child) ask(t testing.TB, request, reply any) {
	t.Helper()
	require.NoError(t, c.in.Encode(request))
	require.NoError(t, c.out.Decode(reply))
}
