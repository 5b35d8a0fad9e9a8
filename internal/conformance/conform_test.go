package conformance

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// bugs lists faults of the faulty plugin, the check that has to catch each, and what that check has
// to say, so that a failure for any other reason does not count.
var bugs = []struct {
	fault       faulty.Fault
	check, says string
}{
	{faulty.ExitAtStart, "start", "exited before its handshake"},
	{"clears-memory", "start", "byte 0 of the source's memory changed"},
	{"ignores-options", "options", "it started with the option"},
	{"copies-nothing", "read", "reported ok, but byte 0 .* had not been written"},
	{faulty.AnswerTwice, "read", `answered read \d+ twice`},
	{faulty.NoProgress, "progress", `the pong listed \[\]`},
	{faulty.AcceptBadPlans, "bad-commands", "past the end of the source was reported ok"},

	{"drops-odd-tails", "sizes", "byte 1048576 of its segment .* had not been written"},
	{"27-bit-offsets", "large", "reported ok, but byte .* and not"},
	{"aligns-the-source", "unaligned", "reported ok, but byte .* and not"},
	{"registers-whole-pages", "edges", "died: .*slice bounds out of range"},
	{"32-bit-offsets", "past-4gib", "had not been written"},
	{"one-batch-only", "small-segments", "had not been written"},
	{"merges-on-one-side", "strided", "reported ok, but byte"},
	{"appends-a-nul", "guard-bytes", "outside the destinations"},
	{"scrambles-in-place", "source-unchanged", "byte 0 of the source's memory changed"},
	{"serves-a-snapshot", "fresh-bytes", "reported ok, but byte .* and not"},
	{faulty.IgnoresRegions, "regions", "after a read into region 1, byte"},

	{"small-request-table", "many-reads", "the request table is full"},
	{"remembers-one-peer", "many-peers", `the hub's .* read from peer \d was reported ok, but`},
	{"serves-or-reads", "both-directions", "busy serving"},

	{"resends-small-reads", "late-write-success", "after a read was reported ok, byte"},
	{"writes-after-an-error", "late-write-error", "after the source was killed .* was written"},
	{"abandons-on-cancel", "late-write-cancel", "after a cancelled read had ended, byte"},
	{"abandons-on-cancel", "late-write-hangup", "after a hangup had ended the reads, byte"},
	{"helper-writes", "late-write-fence", "after the reader's plugin was killed, byte 0"},
	{"keeps-a-cancelled-socket", "read-after-cancel", "reported ok, but byte .* and not"},

	{"ok-when-the-peer-dies", "peer-killed", "from the killed source was reported ok, but"},
	{"dies-with-its-source", "peer-killed", "the reader's plugin died: .*panic: the peer is gone"},
	{"takes-the-end-for-success", "peer-closed", "reported ok, but"},
	{"one-lock-for-all-peers", "peer-frozen", "the other source did not end"},
	{"remembers-one-peer", "peer-restarted", "dial to the source failed"},
	{"dies-with-its-reader", "reader-killed", "the source's plugin died: .*remote disconnect"},
	{"serves-one-reader", "reader-frozen", "the other reader's .* did not end"},

	{"close-closes-all", "two-connections", "endpoint is closed"},
	{"dial-ignores-its-context", "dial-cancel", "still unanswered"},
	{"trusts-addresses", "garbage-address", "the reader's plugin died: .*panic"},
	{"looks-peers-up-by-name", "stale-address", "a read from a dead plugin's address was reported ok"},

	{"leaks-descriptors", "leaks", `the reader's plugin went from \d+ to \d+ descriptors`},
	{"leaks-mappings", "leaks", "shared mappings"},
	{"leaks-threads", "leaks", "threads"},
	{"leaks-c-memory", "leaks", "MiB of memory"},
	{"spins", "idle", "keeps running with nothing to do"},
	{"close-hangs", "exit-on-close", "still ran"},
	{"close-fails", "exit-on-close", "did not close cleanly: exit status 1.*the device is busy"},
	{faulty.OutliveHost, "exit-with-host", "still ran"},
	{"starts-a-daemon", "no-child", `it started process \d+`},
	{"leaves-a-file", "no-file", `it left .*/lock\d+`},
	{"leaves-a-socket", "no-file", `it left .*\.sock`},
	{faulty.HugeMessage, "read", "sent a report that is too large"},

	{"reports-progress-ahead", "honest-progress", `come to \d+ bytes when \d+ had landed`},
	{"16-bit-segment-count", "segment-counts", "had not been written"},
	{"skips-zeros", "contents", "had not been written"},
	{"refuses-itself", "own-address", "our own endpoint"},
	{"small-connection-table", "many-connections", "the table is full"},
	{"small-peer-table", "crowd", "the table is full"},
	{"27-bit-byte-count", "volume", "has wrapped"},
	{"redial-ignores-its-context", "cancel-redial", "but not the next"},
	{"spins", "idle-waiting", "keeps running.*with its source frozen"},
	{"cancel-ends-all", "cancel-one", "failed: .*canceled"},
	{"trusts-plans", "source-bounds", "the source's plugin died"},

	{"hides-peer-gone", "error-peer-gone", "which is not ErrPeerGone"},
	{"calls-a-cancel-a-death", "error-cancelled", "not its context's error"},
	{"hides-unreachable", "error-unreachable", "which is not ErrUnreachable"},
	{"binds-everywhere", "bind-host", "where BindHost is"},
	{"advertises-its-bind", "advertise-host", "the reader did not come there"},
	{"advertises-only-ips", "host-name", "did not start.*ParseAddr"},
	{"splits-at-the-colon", "ipv6", "did not start"},

	{"reads-once", "fragments", "reported ok, but"},
	{"takes-the-end-for-success", "cuts", "reported ok, but .*with the connection closed"},
	{"writes-after-an-error", "late-write-cut", "with one of its streams cut, byte"},
	{"abandons-on-cancel", "cancel-anywhere", "was written.*with a cancel after"},
	{"calls-all-unreachable", "refused", "which was refused, failed with ErrUnreachable"},
	{"has-a-fixed-key", "same-port", "dead plugin.* reported ok"},
	{"calls-all-unreachable", "same-port", "which met another plugin at that port, failed with ErrUnreachable"},
	{"few-accept-slots", "strangers", "while 300 strangers were silent"},
	{"stops-accepting-on-an-error", "descriptors", "had been out of descriptors"},
	{"calls-all-gone", "descriptors", "called that ErrPeerGone"},
	{"close-waits-for-readers", "close-frozen", "still ran"},

	{"resumes-from-the-last-cut", "cuts-twice", `reported ok, but .*with cuts after`},
	{"resumes-without-its-context", "cancel-after-cut", "but not one that is going on after a cut"},
	{"drains-one-cancel", "cancel-twice", "reported ok, but"},
	{"shares-a-cancelled-redial", "cancel-in-redial", "failed: .*canceled"},
	{"128-reads-at-once", "held-reads", "no free slot"},
	{"128-dials-at-once", "held-dials", "no free slot"},
	{"128-answers-at-once", "held-answers", "failed"},
	{"serves-128-readers", "reader-frozen", "the other reader's .* did not end"},
	{"close-waits-for-a-timeout", "close-frozen", "still ran"},
	{"ignores-a-failed-proof", "wrong-key", "whose proof of the key was wrong got"},
	{"ignores-a-failed-proof", "replay", "what a reader had sent there got"},

	{"remembers-each-read", "leaks-reads", "KiB of live heap"},
	{"leaks-on-failed-reads", "leaks-cancels", "cancels.* goroutines"},
	{"leaks-on-failed-dials", "leaks-dials", "dials.* goroutines"},
	{"leaks-on-failed-reads", "leaks-cuts", "were cut.* goroutines"},
	{"leaks-on-lost-readers", "leaks-peers", "peers the hub's plugin went from"},

	{"leaves-the-dials-deadline", "idle-connection", "timeout .*without a read"},
	{"leaves-the-dials-deadline", "busy-connection", "timeout .*of use"},
	{"times-reads-out", "patience", "timed out .*with the source frozen"},
	{"times-reads-out", "slow-link", "timed out .*on a link that takes"},
	{"takes-a-timeout-for-success", "long-freeze", "reported ok, but .*with the source frozen"},
	{"wipes-on-close", "late-write-later", "was written.*after its reads had ended"},
	{"spins", "idle-later", "keeps running with nothing to do"},
	{"keeps-strangers", "silent-strangers", "keeps the connection of a stranger"},
}

func named(t *testing.T, name string) Check {
	t.Helper()
	i := slices.IndexFunc(Checks(), func(c Check) bool { return c.Name == name })
	require.GreaterOrEqual(t, i, 0, "there is no check %s", name)
	return Checks()[i]
}

// withFault returns the faulty plugin on its basic transport, unless the fault needs a shipped one.
func withFault(t *testing.T, fault faulty.Fault) Config {
	t.Helper()
	transport := faulty.Basic
	switch fault {
	case faulty.Raw, faulty.HugeMessage, faulty.AnswerTwice, faulty.NoProgress, faulty.AcceptBadPlans, faulty.OutliveHost:
		transport = "tcp"
	}
	plugin := faulty.New(t, transport, fault)
	return Config{Path: plugin.Path, Env: plugin.Env, Long: 1500 * time.Millisecond, Budget: 5 * time.Minute}
}

func run(t *testing.T, config Config, check string) Result {
	t.Helper()
	return NewSuite(config).Run(t.Context(), named(t, check), hclog.NewNullLogger())
}

func TestEachBugIsCaught(t *testing.T) {
	t.Parallel()
	for _, p := range bugs {
		t.Run(p.check+"/"+string(p.fault), func(t *testing.T) {
			t.Parallel()
			config := withFault(t, p.fault)
			// Some bugs are caught only when the grace runs out, so it is kept short. But close-fails
			// is caught by its exit status, and must have time to exit on a busy machine.
			if p.fault != "close-fails" {
				config.Grace = 100 * time.Millisecond
			}
			if p.check == "descriptors" { // caught when a dial is not answered
				config.Timeout = 5 * time.Second
			}
			result := run(t, config, p.check)
			if result.Status == Skip && p.check == "ipv6" {
				t.Skip(result.Detail)
			}
			assert.Equal(t, Fail, result.Status)
			assert.Regexp(t, p.says, result.Detail)
		})
	}
}

func TestEachCheckHasABugToCatch(t *testing.T) {
	caught := map[string]bool{}
	for _, p := range bugs {
		caught[p.check] = true
	}
	for _, c := range Checks() {
		assert.True(t, caught[c.Name], "nothing shows that %s can fail", c.Name)
	}
}

func TestUnusualButLegalPluginsPass(t *testing.T) {
	t.Parallel()
	for _, q := range []struct {
		fault  faulty.Fault
		check  string
		status Status
		says   string
	}{
		{faulty.None, "late-write-cancel", Pass, "^$"},
		{"cannot-cancel", "late-write-cancel", Pass, "^cannot cancel: it answers ErrNotStopped$"},
		{"cannot-cancel", "read-after-cancel", Pass, "^cannot cancel: it answers ErrNotStopped$"},
		{"waits-for-the-fence", "late-write-cancel", Pass, "^cannot cancel: it waits to be fenced$"},
		{"waits-for-the-fence", "read-after-cancel", Pass, ""},
		{"cannot-cancel", "cancel-redial", Pass, "cannot cancel"},
		{"dials-lazily", "garbage-address", Pass, ""},
		{"pins-1-gib-at-most", "past-4gib", Skip, "makes whole regions resident"},
		{faulty.Raw, "strided", Pass, "^$"},
	} {
		t.Run(q.check+"/"+string(q.fault), func(t *testing.T) {
			t.Parallel()
			result := run(t, withFault(t, q.fault), q.check)
			assert.Equal(t, q.status, result.Status)
			assert.Regexp(t, q.says, result.Detail)
		})
	}
}

func TestAWaivedCheckIsNotRunAndIsShown(t *testing.T) {
	config := withFault(t, "spins")
	config.Waive = []string{"idle"}
	result := run(t, config, "idle")
	assert.Equal(t, Skip, result.Status)
	assert.Contains(t, result.Row(), "WAIVED")
	assert.Contains(t, Report{Checks: []Result{result}}.Summary(), "not known to hold: idle")
	require.NoError(t, ValidateWaivers(config.Waive))
	assert.ErrorContains(t, ValidateWaivers([]string{"late-write-cancel"}), "not a check that can be waived")
}

func TestACheckWithTooFewRoundsIsIncompleteAndNoPass(t *testing.T) {
	t.Parallel()
	config := withFault(t, faulty.None)
	config.Budget = time.Nanosecond
	result := run(t, config, "cuts")
	assert.Equal(t, Skip, result.Status)
	assert.Regexp(t, `INCOMPLETE .*there was time for 8 of \d+ rounds`, result.Row())
	assert.Regexp(t, `^0 passed, 0 failed, 1 incomplete, 0 skipped.*\nIncomplete, and so not known to hold: cuts`, Report{Checks: []Result{result}}.Summary())
}

func TestACheckThatMeetsABusyMomentIsRunAgain(t *testing.T) {
	for busy, status := range map[int]Status{tries - 1: Pass, tries: Skip} {
		check := Check{Name: "unlucky", run: func(r *rig) {
			if busy--; busy >= 0 {
				r.incompletef("the machine is too busy to tell")
			}
		}}
		assert.Equal(t, status, NewSuite(Config{}).Run(t.Context(), check, hclog.NewNullLogger()).Status)
	}
}

func TestAPluginThatWaitsUnderADebuggerStandsInForTheOneNamed(t *testing.T) {
	t.Parallel()
	for as, says := range map[string]string{"reader": "^$", "source": "reported ok, but"} {
		// All the other plugins read wrongly, so the check passes only if the one that waits is its reader.
		faults := faulty.New(t, "tcp", faulty.FlipBit)
		config := Config{Path: faults.Path, Env: faults.Env, AttachAs: as}
		config.Attach, _ = testbin.Debug(t, "cmd/kvhaul-plugin-tcp")
		assert.Regexp(t, says, run(t, config, "read").Detail)
	}
}

func TestLaterChecksAreSkippedWhenNothingWorks(t *testing.T) {
	t.Parallel()
	suite := NewSuite(withFault(t, "copies-nothing"))
	var statuses []Status
	for _, c := range Checks()[:4] {
		statuses = append(statuses, suite.Run(t.Context(), c, hclog.NewNullLogger()).Status)
	}
	assert.Equal(t, []Status{Pass, Pass, Fail, Skip}, statuses)
}

func TestAnEndedCheckLeavesNothing(t *testing.T) {
	t.Parallel()
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	var started []process
	var temp string
	status, detail, _ := runCheck(ctx, NewSuite(withFault(t, "helper-writes")).config, hclog.NewNullLogger(), func(r *rig) {
		c := r.pair(mib)
		started, temp = append(r.descendants(), c.reader.process(), c.source.process()), r.temp
		c.source.freeze()
		interrupt()
		c.mustRead()
	})
	assert.Equal(t, Fail, status)
	assert.Contains(t, detail, "context canceled (while waiting for the reply to")
	assert.NoDirExists(t, temp)
	require.Len(t, started, 4, "two plugins and their helpers")
	for _, p := range started {
		assert.Eventually(t, func() bool { return !p.hasThread("RSDT") }, time.Minute, 10*time.Millisecond)
	}
}

func TestTheWatchdogEndsACheck(t *testing.T) {
	t.Parallel()
	endless := Check{Name: "endless", run: func(r *rig) {
		for {
			r.pause(time.Millisecond)
		}
	}}
	result := NewSuite(Config{Timeout: 10 * time.Millisecond, Budget: 10 * time.Millisecond}).Run(t.Context(), endless, hclog.NewNullLogger())
	assert.Equal(t, Fail, result.Status)
	assert.Equal(t, "the watchdog ended the check after 60ms", result.Detail)
}
