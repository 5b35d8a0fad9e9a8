package conformance_test

import (
	"testing"

	"github.com/kvhaul/kvhaul/sdk/conformance"
)

// In a test beside the plugin's main, no path is needed.
func ExampleTest() {
	TestConformance := func(t *testing.T) {
		conformance.Test(t, conformance.Plugin{})
	}
	_ = TestConformance // in a _test.go file, it is a function at the top level
}

// Settings that change how bytes move are each worth a run.
func ExampleTest_settings() {
	TestConformance := func(t *testing.T) {
		for _, rails := range []string{"1", "8"} {
			t.Run("rails="+rails, func(t *testing.T) {
				conformance.Test(t, conformance.Plugin{
					Path:    "bin/kvhaul-plugin-acme",
					Options: map[string]string{"rails": rails},
					Env:     map[string]string{"ACME_LOG": "debug"},
				})
			})
		}
	}
	_ = TestConformance
}
