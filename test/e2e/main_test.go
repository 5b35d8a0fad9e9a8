package e2e

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

const (
	// waitLimit bounds every wait for something that must happen, on however busy a machine.
	waitLimit = 30 * time.Second
	// never is the default for a host's timeouts. It is far above waitLimit, so they cannot make a test pass.
	never = 10 * waitLimit
	// brief is a timeout that a test waits out.
	brief = 2 * time.Second
)

var transports = []string{"shm", "tcp"}

func TestMain(m *testing.M) {
	// These tests mostly wait for timeouts, so more of them fit side by side than there are cores.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		if children := procfs.Children(os.Getpid()); len(children) > 0 {
			fmt.Println("the tests left the processes", children)
			code = 1
		}
		os.Exit(code)
	}))
}

// each runs a parallel subtest for each value.
func each[T any](t *testing.T, values []T, test func(*testing.T, T)) {
	t.Parallel()
	for _, v := range values {
		t.Run(fmt.Sprint(v), func(t *testing.T) {
			t.Parallel()
			test(t, v)
		})
	}
}
