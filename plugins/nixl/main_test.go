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
	needNIXL = flag.Bool("need-nixl", false, "fail, and do not skip, where NIXL is not installed")
	binDir   = flag.String("bin", "", "a `folder` that holds kvhaul and kvhaul-plugin-nixl, instead of building them")
)

// roleVariable makes the test program a helper process: one that loads NIXL, which a test must not.
const roleVariable = "KVHAUL_TEST_ROLE"

func TestMain(m *testing.M) {
	var err error
	switch os.Getenv(roleVariable) {
	case "":
		os.Exit(nixltest.Run(m))
	case "find":
		_, err = nixl.LoadLibrary("")
	case "direct":
		err = serveDirect()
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

// serveDirect is the role "direct". It reads a directSetup and then directReads from standard input,
// and answers each on standard output.
func serveDirect() error {
	var side directSide
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var setup directSetup
	if err := in.Decode(&setup); err != nil {
		return err
	}
	reply, err := side.open(setup)
	for err == nil {
		var request directRead
		if err = out.Encode(reply); err == nil {
			err = in.Decode(&request)
		}
		if err == nil {
			reply, err = side.handle(request)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// A child is the test's end of a process that runs serveDirect.
type child struct {
	*os.Process
	in  *json.Encoder
	out *json.Decoder
}

func startChild(t testing.TB, env map[string]string) child {
	t.Helper()
	cmd := command("direct", env)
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
