package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

func TestABarIsMetMissedOrNotRun(t *testing.T) {
	rs := runs{{Case: small, Report: bench.Report{Results: []bench.Result{
		{Transport: "shm", GBps: 8.99, LimitGBps: 10, Verified: true},
		{Transport: "tcp", GBps: 9, LimitGBps: 10, Verified: true},
	}}}}
	require.Contains(t, barTable(rs), small+" | 90% of the limit | 89%, **missed** | 90% |")
	require.Contains(t, barTable(rs), traced+" | 80% of the limit | not run | not run |")
}

func TestTheRatioIsToTheFastestRival(t *testing.T) {
	of := func(name, transport string, gbps float64) run {
		return run{Case: name, Report: bench.Report{Results: []bench.Result{{Transport: transport, GBps: gbps}}}}
	}
	table := rivalTable(runs{
		of(large, "shm", 12), of(large+nixlMemory, nixlAlone, 4), of(large+nixlMemory, "nixl", 6),
		of(large, "tcp", 12), of(large+nixlTCP, nixlAlone, 4), of(large+nixlTCP, "nixl", 2),
		of(small, "shm", 12), of(small+nixlMemory, nixlAlone, 4), of(small+nixlMemory, mooncakeAlone, 8),
	})
	require.Contains(t, table, "| 4.0 | 6.0 | not run | 2.0 |")
	require.Contains(t, table, "| 4.0 | 2.0 | not run | 3.0 |")
	require.Contains(t, table, "| 4.0 | not run | 8.0 | 1.5 |")
}
