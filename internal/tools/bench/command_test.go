package bench

import (
	"bufio"
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

// tokenBytes is what a token takes in the default model.
const tokenBytes = 32 * 2 * 8 * 128 * 2

func command(t *testing.T, args string) *exec.Cmd {
	testbin.Build(t, "cmd/kvhaul-plugin-shm")
	testbin.Build(t, "cmd/kvhaul-plugin-tcp")
	return exec.CommandContext(t.Context(), testbin.Build(t, "cmd/kvhaul"), strings.Fields("bench "+args)...)
}

func run(t *testing.T, args string) (stdout, stderr string, exit int) {
	var out, log bytes.Buffer
	cmd := command(t, args)
	cmd.Stdout, cmd.Stderr = &out, &log
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), log.String(), cmd.ProcessState.ExitCode()
}

func results(t *testing.T, args string) []Result {
	stdout, stderr, exit := run(t, "--json --arena 32MiB "+args)
	require.Zero(t, exit, stderr)
	var report Report
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	for _, r := range report.Results {
		require.True(t, r.Verified)
		for _, figure := range []float64{r.GBps, r.LimitGBps, r.P50, r.P99, r.RoundTrip, r.CPUPerGB, r.PluginMiB} {
			require.Positive(t, figure, stdout)
		}
	}
	return report.Results
}

func TestATraceIsReplayedInPartsOnEachTransport(t *testing.T) {
	trace := filepath.Join(t.TempDir(), "trace.jsonl")
	require.NoError(t, os.WriteFile(trace, []byte(smallTrace), 0o644))
	got := results(t, "--transport shm,tcp --tp 4 --concurrency 2 --trace "+trace)
	require.Len(t, got, 2)
	for i, transport := range []string{"shm", "tcp"} {
		require.Equal(t, transport, got[i].Transport)
		require.Equal(t, 4, got[i].Requests)
		require.Equal(t, (1100+476+0+600)*tokenBytes/4, got[i].Bytes)
	}
	require.Contains(t, got[0].Limit, "copy")
	require.Contains(t, got[1].Limit, "streams")
}

func TestSidesThatDifferInEverything(t *testing.T) {
	got := results(t, "--transport tcp --tokens 50 --requests 3 --peers 2 --checksum --producer-tp 4 --consumer-tp 2 "+
		"--consumer-block-size 24 --producer-order block,layer,kv,head,token")
	require.Equal(t, 3*50*tokenBytes, got[0].Bytes)
}

func TestAHybridModelMovesEachRequestsStateOnce(t *testing.T) {
	const token, state = 16 * 2 * 4 * 256 * 2, 48 * (48*128*128*4 + (16+16+48)*3*128*2)
	// Beside a state the arena holds under 150 tokens, so a request goes in two parts.
	got := results(t, "--transport shm --model qwen3.5-27b --tp 4 --tokens 200 --requests 2 --arena 39MiB --consumer-block-size 24")
	require.Equal(t, 2*(200*token+state)/4, got[0].Bytes)
}

func TestSmallPullsAreTimedAndNotCountedAsRequests(t *testing.T) {
	var got Result
	// They count only while a large one runs, and on a busy machine that may end before the first.
	testkit.Eventually(t, "a small pull has run beside a large one", func() bool {
		got = results(t, "--transport tcp --tp 8 --tokens 1000 --requests 4 --small-pulls")[0]
		return got.SmallPulls > 0
	})
	require.Positive(t, got.SmallP50)
	require.GreaterOrEqual(t, got.SmallP99, got.SmallP50)
	require.Equal(t, 4, got.Requests)
	require.Equal(t, 4*1000*tokenBytes/8, got.Bytes)
}

func TestRestartsAndProfiles(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "profiles")
	got := results(t, "--transport shm --tp 8 --tokens 1000 --requests 2 --restarts 1 --option shm:threads=3 --profile "+dir)
	require.Positive(t, got[0].RestartP50)
	require.Contains(t, got[0].Detail, "3 threads")
	profiles, err := filepath.Glob(filepath.Join(dir, "shm-*.pprof"))
	require.NoError(t, err)
	written := slices.DeleteFunc(profiles, func(path string) bool {
		info, err := os.Stat(path)
		return err != nil || info.Size() == 0
	})
	require.Len(t, written, 4, "one for each half and for each plugin that was not killed")
}

func TestWrongBytesFailTheRun(t *testing.T) {
	testbin.Build(t, "internal/tools/bench/testdata/kvhaul-plugin-lazy")
	// The arena has one block, so it still holds the first pull's bytes in the right place.
	stdout, stderr, exit := run(t, "--json --transport lazy --tokens 16 --requests 1 --arena 2MiB")
	require.Equal(t, 1, exit)
	require.Contains(t, stderr, "wrong bytes")
	require.Contains(t, stdout, `"verified": false`)
}

// serve starts a producer's half until the end of the test, and returns its address.
func serve(t *testing.T, args string) string {
	server := command(t, "--serve 127.0.0.1:0 "+args)
	server.Cancel = func() error { return server.Process.Signal(syscall.SIGTERM) }
	log, err := server.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	t.Cleanup(func() {
		_ = server.Wait() // the exit code tells
		require.Zero(t, server.ProcessState.ExitCode())
	})
	line, err := bufio.NewReader(log).ReadString('\n')
	require.NoError(t, err)
	return regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(line)
}

func TestTwoHalves(t *testing.T) {
	t.Setenv("KVHAUL_SECRET", "a secret for both halves")
	args := "--transport tcp --tokens 40 --requests 2 --connect " + serve(t, "")

	stdout, stderr, exit := run(t, "--arena 16MiB "+args)
	require.Zero(t, exit, stderr)
	require.Regexp(t, `tcp +2 +10 MiB .* yes`, stdout)

	t.Setenv("KVHAUL_SECRET", "a secret that is not the same")
	_, stderr, exit = run(t, args)
	require.Equal(t, 1, exit)
	require.Contains(t, stderr, "the same secret")
}

func TestNIXLIsLeftOutIfOnlyTheConsumerHasIt(t *testing.T) {
	consumer := command(t, "--json --tokens 40 --requests 1 --arena 16MiB --connect "+serve(t, "--option nixl:unknown=1"))

	// The consumer runs from a folder in which the tcp plugin also goes by the name of nixl.
	dir := t.TempDir()
	program, err := os.ReadFile(consumer.Path)
	require.NoError(t, err)
	consumer.Path = filepath.Join(dir, "kvhaul")
	require.NoError(t, os.WriteFile(consumer.Path, program, 0o700))
	for _, name := range []string{"tcp", "nixl"} {
		require.NoError(t, os.Symlink(testbin.Build(t, "cmd/kvhaul-plugin-tcp"), filepath.Join(dir, "kvhaul-plugin-"+name)))
	}

	out, err := consumer.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "nixl does not start and is left out")
	require.Contains(t, string(out), `"transport": "tcp"`)
}

func TestBadUsage(t *testing.T) {
	t.Setenv("KVHAUL_SECRET", "")
	for args, want := range map[string]string{
		"--model gpt":                  "the presets are",
		"--tp 3":                       "must divide the 8 KV heads",
		"--tp 12 --model qwen3.5-27b":  "must divide the 16 KV heads",
		"--tp 2 --producer-tp 2":       "one or the other",
		"--consumer-order layer,block": "each axis once",
		"--tokens 0":                   "--tokens is 0",
		"--requests 0":                 "--requests is 0",
		"--arena 4096":                 "with a unit",
		"--arena 1MiB":                 "at least 2 MiB",
		"--option threads":             "K=V",
		"--option smh:threads=1":       "not among the transports",
		"--peers 4 --concurrency 2":    "--concurrency is 2",
		"--serve 0.0.0.0:0":            "KVHAUL_SECRET",
		"--serve 127.0.0.1:0 --tp 2":   "--tp belongs to",
		"--transport shm,absent":       "kvhaul-plugin-absent was not found",
		"--trace command_test.go":      "command_test.go: line 1: ",
	} {
		_, stderr, exit := run(t, args)
		require.Equal(t, 2, exit, args)
		require.Contains(t, stderr, want)
	}
}

func TestAVendorsProgramThatStartsSlowly(t *testing.T) {
	path := filepath.Join(t.TempDir(), "kvhaul-plugin-acme")
	require.NoError(t, os.Rename(testbin.Wrap(t, "cmd/kvhaul-plugin-tcp", "sleep 0.5"), path))
	for command, small := range map[string]string{"bench": "--tokens 16 --requests 1 --arena 8MiB", "chaos": "--faults 0"} {
		run := func(start string) (string, error) {
			out, err := exec.Command(testbin.Build(t, "cmd/kvhaul"), append([]string{command, "--json", "--path", path, "--start-timeout", start}, strings.Fields(small)...)...).CombinedOutput()
			return string(out), err
		}
		out, err := run("1m")
		require.NoError(t, err, out)
		require.Contains(t, out, `"transport": "acme"`)
		out, err = run("100ms")
		require.Error(t, err)
		require.Contains(t, out, "100ms")
	}
}
