// Package conformance is the plugin contract as checks that run against any plugin program. It is
// what sdk/conformance and `kvhaul conform` share.
//
// Each check acts as the host of fresh plugin processes on loopback. A check fails on what it saw
// or on a timeout, and never on how fast something was. Where a fault has to strike at a certain moment,
// the check holds that moment open, by freezing a plugin or the network. A busy machine can only make a check
// slower, or leave it incomplete.
package conformance

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

// DefaultTimeout is the default of Config.Timeout.
const DefaultTimeout = 30 * time.Second

// The longest that a check lets time pass, which is just past the timeouts that people pick.
const (
	defaultLong  = 32 * time.Second
	thoroughLong = 130 * time.Second
)

// How long a check may go on repeating.
const (
	defaultBudget  = 30 * time.Second
	thoroughBudget = 5 * time.Minute
)

// watchdogWaits is how many timeouts a whole check may take.
const watchdogWaits = 5

// tries is how often a check is run at most.
const tries = 3

// Config says what to check.
type Config struct {
	Path         string
	Options, Env map[string]string

	// Timeout bounds each wait for the plugin.
	Timeout time.Duration
	// Grace bounds the waits for what takes no work, such as exiting or falling quiet. It is
	// Timeout by default. A test that expects one of them to run out sets it low.
	Grace time.Duration
	// Long is how long the slow checks let time pass. Only tests set it.
	Long time.Duration
	// Budget is how long a check may go on repeating. Only tests set it.
	Budget time.Duration

	// Attach is a socket at which a plugin waits under a debugger. It stands in for the first of a
	// check's plugins whose name has AttachAs.
	Attach, AttachAs string

	// Thorough makes the slow checks wait longer, and those that repeat go on for longer.
	Thorough bool
	// Waive names checks that are not run. See [ValidateWaivers].
	Waive []string
}

// A Check is one rule of the contract.
type Check struct {
	Name string `json:"name"`
	Rule string `json:"rule"`
	// Waivable is set where a plugin that breaks the rule costs resources or requests, but no data.
	Waivable bool `json:"waivable,omitempty"`

	run   func(*rig)
	slow  bool // it mostly waits, so it runs beside the others
	basic bool // if it fails, all the later ones would fail for the same reason
}

// Checks returns the checks in the order in which they are reported.
func Checks() []Check {
	return slices.Concat(startChecks, byteChecks, loadChecks, limitChecks, stopChecks, peerChecks, dialChecks, errorChecks,
		hostChecks, networkChecks, twiceChecks, portChecks, proofChecks, leakChecks, processChecks, timeChecks)
}

// ValidateWaivers returns an error unless each name is that of a check that may be waived.
func ValidateWaivers(names []string) error {
	var waivable []string
	for _, c := range Checks() {
		if c.Waivable {
			waivable = append(waivable, c.Name)
		}
	}
	for _, name := range names {
		if !slices.Contains(waivable, name) {
			return fmt.Errorf("%q is not a check that can be waived; those are %s", name, strings.Join(waivable, ", "))
		}
	}
	return nil
}

// A Status is how a check ended.
type Status string

// The statuses.
const (
	Pass Status = "pass"
	Fail Status = "fail"
	Skip Status = "skip"
)

// A Result is a check's verdict. Detail says what went wrong, why the check was skipped, or what
// is worth knowing about a pass.
type Result struct {
	Name    string  `json:"name"`
	Status  Status  `json:"status"`
	Detail  string  `json:"detail"`
	Rule    string  `json:"rule"`
	Seconds float64 `json:"seconds"`
	// Waived is set, along with the status Skip, for a check that the user has waived.
	Waived bool `json:"waived,omitempty"`
	// Incomplete is set, along with the status Skip, for a check that found nothing wrong but could not do all that it needs to.
	Incomplete bool `json:"incomplete,omitempty"`
	// Again is, for a failure, the command that runs this check alone.
	Again string `json:"again,omitempty"`
}

// A Suite runs checks on one plugin.
type Suite struct {
	config Config
	broken string // the basic check that has failed
}

// NewSuite returns a suite for the plugin that config names.
func NewSuite(config Config) *Suite {
	config.Timeout = cmp.Or(config.Timeout, DefaultTimeout)
	if config.Attach != "" { // a breakpoint is no hang
		config.Timeout, config.Budget = 24*time.Hour, 24*time.Hour
	}
	config.Grace = cmp.Or(config.Grace, config.Timeout)
	if config.Thorough {
		config.Long, config.Budget = thoroughLong, max(config.Budget, thoroughBudget)
	}
	config.Budget = cmp.Or(config.Budget, defaultBudget)
	config.Long = cmp.Or(config.Long, defaultLong)
	return &Suite{config: config}
}

// Each calls run for each of the checks: first for the basic ones, and then for the slow ones all
// at once, while it goes through the others in order.
func Each(checks []Check, run func(Check)) {
	basics := 0
	for i, c := range checks {
		if c.basic {
			basics = i + 1
		}
	}
	for _, c := range checks[:basics] {
		run(c)
	}
	var slow sync.WaitGroup
	defer slow.Wait()
	for _, c := range checks[basics:] {
		if c.slow {
			slow.Go(func() { run(c) })
		}
	}
	for _, c := range checks[basics:] {
		if !c.slow {
			run(c)
		}
	}
}

// Run runs a check, and leaves none of its processes behind. What they print goes to log.
func (s *Suite) Run(ctx context.Context, c Check, log hclog.Logger) Result {
	result := Result{Name: c.Name, Rule: c.Rule}
	if slices.Contains(s.config.Waive, c.Name) {
		result.Status, result.Waived, result.Detail = Skip, true, "waived: "+c.Rule
		return result
	}
	if s.broken != "" {
		result.Status, result.Detail = Skip, fmt.Sprintf("the check %s has to pass first", s.broken)
		return result
	}

	limit := watchdogWaits*s.config.Timeout + s.config.Budget
	if c.slow || s.config.Thorough {
		limit += 2 * s.config.Long
	}
	began := time.Now()
	for try := 1; ; try++ {
		watched, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the watchdog ended the check after %s", limit))
		result.Status, result.Detail, result.Incomplete = runCheck(watched, s.config, log, c.run)
		// One that is incomplete with time to spare has met a busy moment, which may pass.
		if cancel(); !result.Incomplete || try == tries || s.config.Attach != "" || time.Since(began) >= s.config.Budget {
			break
		}
	}
	result.Seconds = time.Since(began).Round(time.Millisecond).Seconds()

	if result.Status == Fail {
		result.Again = s.config.command(c.Name)
		if c.basic {
			s.broken = c.Name
		}
	}
	return result
}
