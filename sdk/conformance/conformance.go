// Package conformance checks that a transport plugin keeps the contract of package sdk.
//
// It runs the plugin as real processes on this machine, plays their host, and freezes and kills
// them along the way. The command `kvhaul conform` runs the same checks.
package conformance

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	checks "github.com/kvhaul/kvhaul/internal/conformance"
)

// A Plugin is a plugin program and its settings. Several processes of it run at once, all with
// the same settings.
type Plugin struct {
	// Path is the program. If it is empty, the main package in the test's folder is built.
	Path string
	// Options and Env are as under a transport in a host's config.
	Options, Env map[string]string
	// Waive names checks whose rules the backend cannot keep, which are then skipped. Only those that
	// guard no data can be waived, such as "idle".
	Waive []string
	// Thorough makes the checks wait and repeat for some minutes, where they take under one.
	Thorough bool
}

// Test runs each check as a subtest of t, so `go test -run` picks among them. A failure says
// which rule broke and what was seen, along with what the plugin printed.
func Test(t *testing.T, p Plugin) {
	t.Helper()
	if err := checks.ValidateWaivers(p.Waive); err != nil {
		t.Fatal(err)
	}
	if p.Path == "" {
		p.Path = build(t)
	}
	suite := checks.NewSuite(checks.Config{Path: p.Path, Options: p.Options, Env: p.Env, Waive: p.Waive, Thorough: p.Thorough})
	checks.Each(checks.Checks(), func(check checks.Check) {
		t.Run(check.Name, func(t *testing.T) {
			log := hclog.New(&hclog.LoggerOptions{Output: t.Output(), Level: hclog.Debug, DisableTime: true})
			switch result := suite.Run(t.Context(), check, log); {
			case result.Status == checks.Fail:
				result.Again = "go test -run '" + only(t.Name()) + "'"
				t.Error("\n" + result.Explain())
			case result.Incomplete:
				t.Skip("incomplete: " + result.Detail)
			case result.Status == checks.Skip:
				t.Skip(result.Detail)
			case result.Detail != "":
				t.Log(result.Detail)
			}
		})
	})
}

// only returns the pattern for -run that matches the named test and no other.
func only(name string) string {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(name), "/", "$/^") + "$"
}

func build(t *testing.T) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "plugin")
	// With this build mode a package that is not main is an error, and not an archive.
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-buildmode=exe", "-buildvcs=false", "-o", program, ".").CombinedOutput(); err != nil {
		t.Fatalf("building the plugin in the test's folder (set Plugin.Path if it is elsewhere): %v\n%s", err, out)
	}
	return program
}
