package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"

	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

// nixlAlone is the transport name in the results of NIXL without kvhaul, which have only a rate.
const nixlAlone = "NIXL alone"

var directLine = regexp.MustCompile(`(?m)^BenchmarkDirect/(same-machine|tcp)/(32|4)KiB\S*\s.*?([\d.]+) GB/s`)

// measureDirect runs the nixl plugin's benchmark of the library by itself, at its best settings.
func measureDirect() (runs, error) {
	args := []string{"test", "./plugins/nixl", "-run", "NONE", "-bench", "BenchmarkDirect", "-benchtime", "5x"}
	command := "go " + strings.Join(args, " ")
	fmt.Fprintln(os.Stderr, command)
	out, err := exec.Command("go", args...).CombinedOutput()
	rs := parseDirect(command, string(out))
	if err != nil || len(rs) == 0 {
		return nil, fmt.Errorf("%s gave no figures:\n%s", command, out)
	}
	return rs, nil
}

func parseDirect(command, out string) (rs runs) {
	for _, m := range directLine.FindAllStringSubmatch(out, -1) {
		name := map[string]string{"32": large, "4": small}[m[2]] + map[string]string{"same-machine": nixlMemory, "tcp": nixlTCP}[m[1]]
		gbps, _ := strconv.ParseFloat(m[3], 64) // the testing package printed it
		rs = append(rs, run{Case: name, Command: command, Report: bench.Report{Results: []bench.Result{{Transport: nixlAlone, GBps: gbps}}}})
	}
	return rs
}
