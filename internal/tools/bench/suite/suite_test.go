package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

func TestABarIsMetMissedOrNotRun(t *testing.T) {
	rs := runs{{Case: small, Report: bench.Report{Results: []bench.Result{
		{Transport: "shm", GBps: 8.99, LimitGBps: 10, Verified: true},
		{Transport: "tcp", GBps: 8.5, LimitGBps: 10, Verified: true},
	}}}}
	require.Contains(t, barTable(rs), small+" | 90% of the limit on shm, 85% on tcp | 89%, **missed** | 85% |")
	require.Contains(t, barTable(rs), traced+" | 80% of the limit | not run | not run |")
}

func TestTheRatioIsToTheFasterNIXL(t *testing.T) {
	of := func(name, transport string, gbps float64) run {
		return run{Case: name, Report: bench.Report{Results: []bench.Result{{Transport: transport, GBps: gbps}}}}
	}
	table := nixlTable(runs{
		of(large, "shm", 12), of(large+nixlMemory, nixlAlone, 4), of(large+nixlMemory, "nixl", 6),
		of(large, "tcp", 12), of(large+nixlTCP, nixlAlone, 4), of(large+nixlTCP, "nixl", 2),
	})
	require.Contains(t, table, "| 4.0 | 6.0 | 2.0 |")
	require.Contains(t, table, "| 4.0 | 2.0 | 3.0 |")
}
