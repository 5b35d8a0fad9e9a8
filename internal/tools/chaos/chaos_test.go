package chaos

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

func TestMain(m *testing.M) {
	// The parallel campaigns mostly wait for timeouts, so all three fit on two cores.
	if err := flag.Set("test.parallel", "3"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func options(t *testing.T, transport host.Transport, faults int, only ...string) Options {
	kinds, err := Kinds(only...)
	require.NoError(t, err)
	return Options{
		Program: testbin.Build(t, "cmd/kvhaul"), Transport: transport, Faults: faults, Seed: rand.Uint64(), Kinds: kinds,
		Stall: DefaultStall, Progress: func(int) {}, Broken: func(string) {},
	}
}

func run(t *testing.T, o Options) (*Report, string) {
	report, err := Run(t.Context(), o)
	require.NoError(t, err)
	t.Cleanup(func() {
		if !t.Failed() {
			require.NoError(t, os.RemoveAll(report.Logs))
		}
	})
	var text strings.Builder
	report.Print(&text)
	return report, text.String()
}

func TestOneFaultOfEachKindBreaksNoPromise(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"shm", "tcp"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			report, text := run(t, options(t, host.Transport{Name: name, Path: testbin.Build(t, "cmd/kvhaul-plugin-"+name)}, len(kinds)))
			require.Empty(t, report.Broken, text)
			require.Equal(t, len(kinds), report.Faults, text)
			for _, kind := range KindNames() {
				done := slices.ContainsFunc(report.Kinds, func(k KindReport) bool { return k.Name == kind })
				require.True(t, done || report.Skipped[kind] != "", "%s is missing from\n%s", kind, text)
				require.False(t, done && name == "shm" && kind == "reset-idle-streams", "shm has no streams")
				require.False(t, name == "tcp" && strings.Contains(report.Skipped[kind], "no TCP port"), "tcp's port must be found")
			}
			midRead := 0
			for _, k := range report.Kinds {
				midRead += k.MidRead
			}
			require.Positive(t, midRead, text) // on a busy machine, some reads outrun the freeze
			require.Positive(t, report.OK)
			require.Positive(t, report.Failed)
			require.Equal(t, 6, strings.Count(text, "\nkept "), text)
		})
	}
}

func TestAPluginThatStartsSlowlyBreaksNoPromise(t *testing.T) {
	t.Parallel()
	slow := testbin.Wrap(t, "cmd/kvhaul-plugin-shm", fmt.Sprint("sleep ", 2*DefaultStall.Seconds()))
	report, text := run(t, options(t, host.Transport{Name: "shm", Path: slow}, 1, "restart-producer-plugin"))
	require.Empty(t, report.Broken, text)
	require.Equal(t, 1, report.Faults, text)
}

func TestWrongBytesAreFoundOut(t *testing.T) {
	backend := faulty.New(t, "shm", faulty.FlipBit)
	o := options(t, host.Transport{Name: "shm", Path: backend.Path, Env: backend.Env}, 1, "cancel-pull")
	o.Stall = 250 * time.Millisecond // the failures of the host that has checksums are waited out

	report, text := run(t, o)
	require.Positive(t, report.WrongBytes, text)
	require.Contains(t, text, "\nBROKEN  ok means")
}

func TestABackendThatBreaksPromisesIsFoundOut(t *testing.T) {
	backend := faulty.New(t, "shm", faulty.None)
	o := options(t, host.Transport{Name: "shm", Path: backend.Path, Env: backend.Env}, 3, "cancel-pull")
	o.Stall = 500 * time.Millisecond // the failures are waited out
	o.Progress = func(faults int) { backend.Set([]faulty.Fault{faulty.WriteLate, faulty.Fail}[faults-1]) }

	report, text := run(t, o)
	require.Positive(t, report.LateWrites, text)
	require.Positive(t, report.NeedlessFailures+report.Excused, text)
	require.Equal(t, 1, report.Unrecovered, text)
	require.Contains(t, text, "\nBROKEN  An event gives")
	require.DirExists(t, report.Logs)
}

func TestALeakIsFoundOut(t *testing.T) {
	t.Parallel()
	backend := faulty.New(t, "shm", faulty.None)
	o := options(t, host.Transport{Name: "shm", Path: backend.Path, Env: backend.Env}, 2, "cancel-offer")
	o.Progress = func(int) { backend.Set(faulty.LeakDescriptors) }

	report, text := run(t, o)
	require.Positive(t, report.Leaks, text)
	require.Contains(t, strings.Join(report.Broken, "\n"), "descriptors, up from")
}

// This test is not parallel, so that the process's only children are its own hosts.
func TestAHostsDeathIsFoundOut(t *testing.T) {
	o := options(t, host.Transport{Name: "shm", Path: testbin.Build(t, "cmd/kvhaul-plugin-shm")}, 2, "cancel-pull")
	o.Progress = func(int) { require.NoError(t, syscall.Kill(procfs.Children(os.Getpid())[0], syscall.SIGKILL)) }

	report, text := run(t, o)
	require.Equal(t, 1, report.HostDeaths, text)
	require.Empty(t, procfs.Children(os.Getpid()))
}

func TestAPluginThatCannotStartIsAnErrorInItsOwnWords(t *testing.T) {
	backend := faulty.New(t, "shm", faulty.FailInOpen)
	_, err := Run(t.Context(), options(t, host.Transport{Name: "shm", Path: backend.Path, Env: backend.Env}, 1))
	require.ErrorContains(t, err, faulty.ErrorText)
}

func TestTheSeedDecidesTheFaults(t *testing.T) {
	names := func(seed uint64) (names []string) {
		for _, k := range drawFaults(kinds, 100, rand.New(rand.NewPCG(seed, 0))) {
			names = append(names, k.Name)
		}
		return names
	}
	require.Equal(t, names(1), names(1))
	require.NotEqual(t, names(1), names(2))
	require.ElementsMatch(t, KindNames(), names(1)[:len(kinds)])
}
