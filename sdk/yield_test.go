package sdk

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestLeavingACoreMovesTheThreadAndKeepsItsAffinity(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.CPUSet
	require.NoError(t, unix.SchedGetaffinity(0, &before))
	if before.Count() < 2 {
		t.Skip("this test needs two cores")
	}
	const tries = 100
	moves := 0
	for range tries {
		from, _ := currentCore()
		leaveCore()
		if to, _ := currentCore(); to != from {
			moves++
		}
	}
	require.Greater(t, moves, tries/2) // Linux may move it back before we look
	require.NoError(t, unix.SchedGetaffinity(0, &after))
	require.Equal(t, before, after)
}

func TestACoreIsSharedAfterSeveralYieldsInARowThatOthersUsed(t *testing.T) {
	var y yielder
	var shared []bool
	for _, took := range []time.Duration{emptyYield, emptyYield, 0, emptyYield, emptyYield, emptyYield, emptyYield} {
		shared = append(shared, y.record(time.Time{}, took))
	}
	require.Equal(t, []bool{false, false, false, false, false, true, false}, shared)
	require.Zero(t, y.skipUntil)
}

func TestAWorkerStopsYieldingToAThreadThatKeepsTheCore(t *testing.T) {
	var y yielder
	now := time.Now()
	y.record(now, time.Hour)
	require.Equal(t, now.Add(skipFactor*time.Hour), y.skipUntil)
	y.yield()
	require.Equal(t, 1, y.taken, "it yielded again")
}
