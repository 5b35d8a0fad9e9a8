// Package conformance is the plugin contract as checks that run against any plugin program. It is
// what sdk/conformance and `kvhaul conform` share.
//
// Each check acts as the host of fresh plugin processes on loopback. A check fails on what it saw
// or on a timeout, and never on how fast something was, so a busy machine can only make it slower
// or miss a flaw.
package conformance

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
)

// DefaultTimeout is the default of Config.Timeout.
const DefaultTimeout = 30 * time.Second

// watchdogWaits is how many timeouts a whole check may take.
const watchdogWaits = 5

// Config says what to check.
type Config struct {
	Path         string
	Options, Env map[string]string

	// Timeout bounds each wait for the plugin.
	Timeout time.Duration
	// Grace bounds the waits for what takes no work, such as exiting or falling quiet. It is
	// Timeout by default. A test that expects one of them to run out sets it low.
	Grace time.Duration
}

// A Check is one rule of the contract.
type Check struct {
	Name string `json:"name"`
	Rule string `json:"rule"`

	run   func(*rig)
	basic bool // if it fails, all the later ones would fail for the same reason
}

// Checks returns the checks in the order in which they run.
func Checks() []Check {
	return slices.Concat(startChecks, byteChecks, loadChecks, stopChecks, peerChecks, dialChecks, processChecks)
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
	// Again is, for a failure, the command that runs this check alone.
	Again string `json:"again,omitempty"`
}

// A Suite runs checks on one plugin, one at a time.
type Suite struct {
	config Config
	broken string // the basic check that has failed
}

// NewSuite returns a suite for the plugin that config names.
func NewSuite(config Config) *Suite {
	config.Timeout = cmp.Or(config.Timeout, DefaultTimeout)
	config.Grace = cmp.Or(config.Grace, config.Timeout)
	return &Suite{config: config}
}

// Run runs a check, and leaves none of its processes behind. What they print goes to log.
func (s *Suite) Run(ctx context.Context, c Check, log hclog.Logger) Result {
	result := Result{Name: c.Name, Rule: c.Rule}
	if s.broken != "" {
		result.Status, result.Detail = Skip, fmt.Sprintf("the check %s has to pass first", s.broken)
		return result
	}

	limit := watchdogWaits * s.config.Timeout
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the watchdog ended the check after %s", limit))
	defer cancel()
	began := time.Now()
	result.Status, result.Detail = runCheck(ctx, s.config, log, c.run)
	result.Seconds = time.Since(began).Round(time.Millisecond).Seconds()

	if result.Status == Fail {
		result.Again = s.config.command(c.Name)
		if c.basic {
			s.broken = c.Name
		}
	}
	return result
}
