package conformance

import (
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/internal/plugin/tempdir"
)

// A rig is all that one check sets up. Only the check's goroutine calls its methods and those of
// its nodes. Like a test's Fatal, they end that goroutine when something goes wrong, so a check
// needs no error handling.
type rig struct {
	Config
	ctx   context.Context
	abort context.CancelCauseFunc // for a plugin that dies or breaks the protocol
	log   hclog.Logger
	rand  *mathrand.Rand // seeded alike each time, so that a check repeats its plans
	temp  string         // the plugins' TMPDIR
	mark  string         // in the environment of the plugins and of all that they start

	// The next plugins' BindHost and AdvertiseHost, unless the rig has a network.
	bind, advertise string
	network         *network

	memories []*memory
	nodes    []*node
	cleanups []func()
	lastID   uint64

	began      time.Time
	impostors  bool // the next plugins give wrong proofs of a key
	attached   bool // Config.Attach has been used
	incomplete bool

	during string // what a failure adds of its circumstances
	status Status
	detail []string
}

// runCheck runs a check on a new rig.
func runCheck(ctx context.Context, config Config, log hclog.Logger, check func(*rig)) (status Status, detail string, incomplete bool) {
	r := &rig{Config: config, log: log, rand: mathrand.New(mathrand.NewPCG(1, 2)), mark: rand.Text(), status: Pass}
	r.bind, r.advertise, r.began = loopback, loopback, time.Now()
	r.ctx, r.abort = context.WithCancelCause(ctx)

	over := make(chan struct{})
	go func() {
		defer close(over)
		var err error
		r.temp, err = tempdir.Make("kvhaul")
		r.must(err)
		check(r)
		r.audit()
	}()
	<-over // every wait of the check also waits for r.ctx
	r.abort(nil)
	r.tearDown()
	if r.Attach != "" && !r.attached && r.status == Pass {
		r.incompletef("it has no plugin whose name has %q, and so attached to none", r.AttachAs)
	}
	if incomplete = r.incomplete && r.status == Pass; incomplete {
		r.status = Skip
	}
	return r.status, strings.Join(r.detail, "; "), incomplete
}

// audit ends every check: plugins that should be alive answer a ping, and no stray byte was written.
func (r *rig) audit() {
	for _, n := range r.nodes {
		if !n.mayExit.Load() {
			n.thaw()
			n.ping()
		}
	}
	for _, m := range r.memories {
		r.must(m.verify())
	}
}

func (r *rig) tearDown() {
	// Killing one plugin may crash another, which no longer counts.
	var live []*node
	for _, n := range r.nodes {
		if !n.mayExit.Swap(true) {
			live = append(live, n)
		}
	}
	r.killDescendants()
	for _, n := range live {
		n.plugin.Kill()
	}
	for _, n := range r.nodes {
		if err := n.plugin.Stop(); err != nil && r.status != Fail {
			r.status, r.detail = Fail, []string{fmt.Sprintf("%s: %v", n, err)}
		}
		<-n.sessionEnded
		n.log.Flush()
	}
	// A read often fails a moment before the death that caused it is noticed.
	for _, n := range live {
		if cause := n.plugin.Cause(); r.status == Fail && !strings.HasPrefix(cause, "signal SIGKILL") && !strings.Contains(r.detail[0], cause) {
			r.notef("%s died: %s", n, cause)
		}
	}
	for _, cleanup := range r.cleanups {
		cleanup()
	}
	for _, m := range r.memories {
		m.arena.Close()
	}
	os.RemoveAll(r.temp)
}

// notef adds to the detail of the check's result.
func (r *rig) notef(format string, args ...any) {
	if note := fmt.Sprintf(format, args...); !slices.Contains(r.detail, note) {
		r.detail = append(r.detail, note)
	}
}

func (r *rig) failf(format string, args ...any) { r.end(Fail, fmt.Sprintf(format, args...)) }
func (r *rig) skipf(format string, args ...any) { r.end(Skip, fmt.Sprintf(format, args...)) }

func (r *rig) must(err error) {
	if err != nil {
		r.end(Fail, err.Error())
	}
}

func (r *rig) end(status Status, detail string) {
	if status == Fail && r.during != "" {
		detail += " (" + r.during + ")"
	}
	r.status, r.detail = status, []string{detail}
	runtime.Goexit()
}

func (r *rig) newID() uint64 {
	r.lastID++
	return r.lastID
}

// within reports whether event is closed before limit has passed. what names the event.
func (r *rig) within(limit time.Duration, event <-chan struct{}, what string) bool {
	select {
	case <-event:
	case <-time.After(limit):
	case <-r.ctx.Done():
		if event == nil {
			r.must(context.Cause(r.ctx))
		}
		r.failf("%v (while waiting for %s)", context.Cause(r.ctx), what)
	}
	return closed(event)
}

// await waits for an event that has to come.
func (r *rig) await(event <-chan struct{}, what string) {
	if !r.within(r.Timeout, event, what) {
		r.failf("waited %s in vain for %s", r.Timeout, what)
	}
}

// pause gives the plugins time to do something that they should not.
func (r *rig) pause(d time.Duration) { r.within(d, nil, "") }

// eventually polls until problem returns nil, and fails with its last error after limit.
func (r *rig) eventually(limit time.Duration, problem func() error) {
	deadline := time.Now().Add(limit)
	for wait := 100 * time.Microsecond; ; wait = min(2*wait, 50*time.Millisecond) {
		late := time.Now().After(deadline)
		err := problem()
		if err == nil {
			return
		} else if late {
			r.failf("%v, also after %s", err, limit)
		}
		r.pause(wait)
	}
}

// repeat calls round as often as the check needs, and four times as often in a thorough run. It returns how many
// rounds there were.
func (r *rig) repeat(need int, round func(i int)) (rounds int) {
	if r.Thorough {
		return r.repeatUpTo(need, 4*need, round)
	}
	return r.repeatExactly(need, round)
}

func (r *rig) repeatExactly(need int, round func(i int)) (rounds int) {
	return r.repeatUpTo(need, need, round)
}

// repeatUpTo stops early once the check's budget is spent, so that a slow backend does not run into the watchdog. If
// that leaves fewer rounds than it needs, the check is incomplete. Rounds beyond those get only a few seconds.
func (r *rig) repeatUpTo(need, most int, round func(i int)) (rounds int) {
	const extra = 8 * time.Second
	began := time.Now()
	for ; rounds < need && (rounds < min(need, 8) || time.Since(r.began) < r.Budget); rounds++ {
		round(rounds)
	}
	if rounds < need {
		r.incompletef("there was time for %d of %d rounds", rounds, need)
	}
	for ; rounds >= need && rounds < most && time.Since(began) < extra; rounds++ {
		round(rounds)
	}
	return rounds
}

// incompletef records that the check has not been able to do all that it needs to.
func (r *rig) incompletef(format string, args ...any) {
	if !r.incomplete {
		r.notef(format, args...)
	}
	r.incomplete = true
}

func closed(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}
