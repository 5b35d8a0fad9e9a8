// Command kvhaul-plugin-faulty is a transport plugin with the faults that package faulty lists.
// It is for tests only.
//
// A fault acts before the handshake (start.go), around a shipped transport (wrap.go), inside the
// program's own transport (the *_bugs.go files), or in the plugin protocol (raw.go).
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/plugins/shm"
	"github.com/kvhaul/kvhaul/plugins/tcp"
	"github.com/kvhaul/kvhaul/sdk"
)

// The arguments with which some faults run this program again as a child.
const (
	idleChild    = "idle-child"
	writingChild = "writing-child"
)

func main() {
	if len(os.Args) > 1 {
		if os.Args[1] == writingChild {
			writeAfterParentDies()
		}
		hang()
	}
	switch f := fault(); f {
	case faulty.Raw, faulty.NoProgress, faulty.AcceptBadPlans, faulty.AnswerTwice, faulty.StaleAnswers,
		faulty.HugeMessage, faulty.DropSession, faulty.OutliveHost:
		serveRaw(f)
	default:
		beforeHandshake(f)
		wrapped := os.Getenv(faulty.TransportVariable)
		sdk.Serve(sdk.Plugin{Name: "faulty", Version: "1", LocalOnly: wrapped == "shm", AnyRegion: wrapped != faulty.Basic || f == faulty.IgnoresRegions, Open: open})
	}
}

// fault returns the fault that is set now.
func fault() faulty.Fault { return faulty.Fault(must(os.ReadFile(os.Getenv(faulty.FileVariable)))) }

// testDir is a folder that the test removes, outside those that the host gives a plugin.
func testDir() string { return filepath.Dir(os.Getenv(faulty.FileVariable)) }

func open(ctx context.Context, env sdk.Env) (sdk.Transport, error) {
	f := fault()
	switch f {
	case faulty.HangInOpen:
		hang()
	case faulty.FailInOpen:
		return nil, errors.New(faulty.ErrorText)
	case faulty.PanicInOpen:
		panic(faulty.ErrorText)
	}
	if os.Getenv(faulty.TransportVariable) == faulty.Basic {
		var bug func(*basic)
		for _, bugs := range []map[faulty.Fault]func(*basic){basicBugs, networkBugs, longevityBugs, recoveryBugs, capacityBugs} {
			if bugs[f] != nil {
				bug = bugs[f]
			}
		}
		if bug == nil {
			return nil, fmt.Errorf("the basic transport has no fault %q", f)
		}
		return openBasic(env, bug)
	}
	inner, err := openShipped(ctx, env)
	return &wrapper{Transport: inner, env: env, first: f}, err
}

func openShipped(ctx context.Context, env sdk.Env) (sdk.Transport, error) {
	if os.Getenv(faulty.TransportVariable) == "shm" {
		return shm.Plugin().Open(ctx, env)
	}
	return tcp.Plugin().Open(ctx, env)
}

// hang blocks for longer than any test, and then ends a process that a failed test has left.
func hang() {
	time.Sleep(10 * time.Minute)
	os.Exit(3)
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
