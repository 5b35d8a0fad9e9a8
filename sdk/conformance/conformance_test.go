package conformance_test

import (
	"testing"

	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/sdk/conformance"
)

func TestShm(t *testing.T) {
	t.Parallel()
	conformance.Test(t, conformance.Plugin{Path: testbin.Build(t, "cmd/kvhaul-plugin-shm")})
}

func TestTCP(t *testing.T) {
	t.Parallel()
	conformance.Test(t, conformance.Plugin{Path: testbin.Build(t, "cmd/kvhaul-plugin-tcp")})
}
