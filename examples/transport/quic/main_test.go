package main

import (
	"testing"

	"github.com/kvhaul/kvhaul/sdk/conformance"
)

func TestConformance(t *testing.T) { conformance.Test(t, conformance.Plugin{}) }
