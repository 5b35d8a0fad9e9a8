package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

// The transport names in the results of other libraries without kvhaul, which have only a rate.
const (
	nixlAlone     = "NIXL alone"
	mooncakeAlone = "Mooncake alone"
)

var nixlBenchmark = []string{"go", "test", "./plugins/nixl", "-run", "NONE", "-bench", "BenchmarkDirect", "-benchtime", "5x"}

const mooncakeBenchmark = "python/tests/bench_mooncake.sh"

var directLine = regexp.MustCompile(`(?m)^BenchmarkDirect/(same-machine|tcp)/(32|4)KiB\S*\s.*?([\d.]+) GB/s`)

// measureDirect runs the benchmark of a library by itself, at its best settings.
// The arguments in local belong to this machine, and are left out of the results.
func measureDirect(library string, args []string, local ...string) (runs, error) {
	command := strings.Join(args, " ")
	fmt.Fprintln(os.Stderr, command)
	out, err := exec.Command(args[0], slices.Concat(args[1:], local)...).CombinedOutput()
	rs := parseDirect(library, command, string(out))
	if err != nil || len(rs) == 0 {
		return nil, fmt.Errorf("%s gave no figures:\n%s", command, out)
	}
	return rs, nil
}

func parseDirect(library, command, out string) (rs runs) {
	for _, m := range directLine.FindAllStringSubmatch(out, -1) {
		name := map[string]string{"32": large, "4": small}[m[2]] + map[string]string{"same-machine": nixlMemory, "tcp": nixlTCP}[m[1]]
		gbps, _ := strconv.ParseFloat(m[3], 64) // the testing package printed it
		rs = append(rs, run{Case: name, Command: command, Report: bench.Report{Results: []bench.Result{{Transport: library, GBps: gbps}}}})
	}
	return rs
}
