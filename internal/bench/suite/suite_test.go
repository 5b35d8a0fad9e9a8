package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/bench"
)

func TestABarIsMetMissedOrNotRun(t *testing.T) {
	rs := runs{{Case: small, Report: bench.Report{Results: []bench.Result{
		{Transport: "shm", GBps: 8.99, LimitGBps: 10, Verified: true},
		{Transport: "tcp", GBps: 8.5, LimitGBps: 10, Verified: true},
	}}}}
	require.Contains(t, barTable(rs), small+" | 90% of the limit on shm, 85% on tcp | 89%, **missed** | 85% |")
	require.Contains(t, barTable(rs), traced+" | 80% of the limit | not run | not run |")
}
