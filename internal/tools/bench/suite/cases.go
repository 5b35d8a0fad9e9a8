package main

import (
	"fmt"

	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

// The cases' names.
const (
	large          = "512 MiB in pieces of 32 KiB"
	small          = "512 MiB in pieces of 4 KiB"
	hybrid         = "512 MiB of a hybrid model"
	gather         = "TP 4 to TP 1, pieces of 512 B"
	spread         = "TP 1 to TP 4, pieces of 512 B"
	reblock        = "blocks of 16 to blocks of 24"
	checksums      = "512 MiB with checksums"
	encrypted      = "512 MiB encrypted"
	traced         = "the trace, 8 at a time"
	oneBlock       = "one block of 2 MiB"
	tinyBlock      = "one block of 256 KiB"
	withSmallPulls = "512 MiB with one-block pulls beside"
	onePeer        = "64 pulls of 16 MiB from one peer"
	manyPeers      = "64 pulls of 16 MiB from 64 peers"
	huge           = "2 GiB in 524,288 pieces"
	nixlMemory     = ", over shared memory"
	nixlTCP        = ", over TCP"
)

const (
	traceFile = "TRACE"

	ourTransports = "--transport shm,tcp"
	in4KiB        = " --tp 8 --tokens 32768"
	onMemory      = "--transport nixl --requests 10 --env UCX_TLS=sysv,posix,self --env UCX_MM_SEG_SIZE=34K --env UCX_MM_ERROR_HANDLING=y"
	onTCP         = "--transport nixl --requests 6 --env UCX_TLS=tcp --env UCX_TCP_TX_SEG_SIZE=72K --env UCX_TCP_RX_SEG_SIZE=72K"
)

// Cases that are compared with each other are neighbours, since a machine's speed drifts.
var cases = []struct{ name, args string }{
	{spread, ourTransports + " --consumer-tp 4"},
	{checksums, ourTransports + " --checksum"},
	{gather, ourTransports + " --producer-tp 4"},
	{reblock, ourTransports + " --consumer-block-size 24"},
	{hybrid, ourTransports + " --model qwen3.5-27b --tokens 5843 --requests 40"}, // its state is as large as 2,349 tokens
	{large, ourTransports + " --requests 40 --restarts 5"},
	{encrypted, "--transport tcp --requests 40 --option encrypt_loopback=true"},
	{small, ourTransports + in4KiB + " --requests 40"},
	{large + nixlMemory, onMemory},
	{large + nixlTCP, onTCP},
	{small + nixlMemory, onMemory + in4KiB},
	{small + nixlTCP, onTCP + in4KiB + " --env UCX_TCP_NODELAY=n --option window=1024 --option parallel=16"},
	{traced, ourTransports + " --trace " + traceFile + " --requests 100 --concurrency 8"},
	{oneBlock, ourTransports + " --tokens 16 --requests 5000"},
	{tinyBlock, ourTransports + " --tp 8 --tokens 16 --requests 10000"},
	{withSmallPulls, ourTransports + " --small-pulls --requests 60"},
	{onePeer, ourTransports + " --tokens 128 --requests 1280 --concurrency 64"},
	{manyPeers, ourTransports + " --tokens 128 --requests 1280 --peers 64"},
	{huge, ourTransports + " --tp 8 --tokens 131072 --requests 3"},
}

// A bar is a performance target for one case, perhaps relative to a base case.
type bar struct {
	promise    string
	name, base string
	check      func(r, base bench.Result) (figure string, met bool)
}

var bars = []bar{
	{"90% of the limit", large, large, ofLimit(90)},
	{"90% of the limit", small, small, ofLimit(90)},
	{"half the speed of equal geometries", gather, large, ofBase(50, 50)},
	{"half the speed of equal geometries", reblock, large, ofBase(50, 50)},
	{"85% of the speed of a plain cache", hybrid, large, ofBase(85, 85)},
	{"60% of the speed of equal geometries", spread, large, ofBase(60, 60)},
	{"35% of the speed without on shm, 60% on tcp", checksums, large, ofBase(35, 60)},
	{"40% of the speed in the clear", encrypted, large, ofBase(0, 40)},
	{"80% of the limit", traced, traced, ofLimit(80)},
	{"5 empty gRPC calls and its copy", oneBlock, oneBlock, withinFiveCalls},
	{"5 empty gRPC calls and its copy", tinyBlock, tinyBlock, withinFiveCalls},
	{"their p99 under a tenth of a large pull", withSmallPulls, withSmallPulls, func(r, _ bench.Result) (string, bool) {
		return within(r.SmallP99, r.P50/10, "ms")
	}},
	{"80% of the speed with one peer", manyPeers, onePeer, ofBase(80, 80)},
	{"after a restart, within twice a warm pull", large, large, func(r, _ bench.Result) (string, bool) {
		return within(r.RestartP50, 2*r.WarmP50, "ms")
	}},
	{"a plugin under 64 MiB beside the arenas", huge, huge, func(r, _ bench.Result) (string, bool) {
		return within(r.PluginMiB, 64, "MiB")
	}},
}

func ofLimit(percent float64) func(r, _ bench.Result) (string, bool) {
	return func(r, _ bench.Result) (string, bool) { return atLeast(100*r.GBps/r.LimitGBps, percent) }
}

func ofBase(shm, tcp float64) func(r, base bench.Result) (string, bool) {
	return func(r, base bench.Result) (string, bool) {
		return atLeast(100*r.GBps/base.GBps, map[string]float64{"shm": shm, "tcp": tcp}[r.Transport])
	}
}

// withinFiveCalls takes the copy to run at the limit, which is strict for so few bytes.
func withinFiveCalls(r, _ bench.Result) (string, bool) {
	return within(r.P50, 5*r.RoundTrip+float64(r.Bytes/r.Requests)/r.LimitGBps/1e6, "ms")
}

func atLeast(percent, least float64) (string, bool) {
	return fmt.Sprintf("%d%%", int(percent)), percent >= least
}

func within(got, most float64, unit string) (string, bool) {
	return fmt.Sprintf("%.3g %s of %.3g", got, unit, most), got <= most
}
