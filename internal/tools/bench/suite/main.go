// Command suite is `make bench`. It runs `kvhaul bench` on every case that has a bar, keeps the
// reports in one JSON file, and from that file prints the tables and draws the chart of the manual.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

// A run is one case, and what `kvhaul bench --json` said of it.
type run struct {
	Case    string `json:"case"`
	Command string `json:"command"`
	bench.Report
}

type runs []run

// result returns a transport's figures in a case. They are not Verified if it was not run.
func (rs runs) result(name, transport string) bench.Result {
	for _, r := range rs {
		for _, result := range r.Results {
			if r.Case == name && result.Transport == transport {
				return result
			}
		}
	}
	return bench.Result{}
}

func main() {
	program := flag.String("kvhaul", "", "the `program` to run; without it, the figures are read from the JSON file")
	trace := flag.String("trace", "", "a trace `file` in Mooncake's format")
	mooncake := flag.String("mooncake", "", "a `folder` to install Mooncake in; without it, Mooncake is not measured")
	out := flag.String("out", "bin/performance", "the `path` of the JSON and SVG files, and of any page to update, without the extension")
	flag.Parse()
	if err := suite(*program, *trace, *mooncake, *out); err != nil {
		fmt.Fprintln(os.Stderr, "suite:", err)
		os.Exit(1)
	}
}

func suite(program, trace, mooncake, out string) error {
	if program != "" {
		rs, err := measure(program, trace, mooncake)
		if err != nil {
			return err
		}
		text, err := json.MarshalIndent(rs, "", " ")
		if err := errors.Join(err, os.WriteFile(out+".json", append(text, '\n'), 0o644)); err != nil {
			return err
		}
	}
	rs, err := load(out + ".json")
	if err != nil {
		return err
	}
	fmt.Print(rivalTable(rs), "\n", barTable(rs), "\n", figureTable(rs))
	if page, err := os.ReadFile(out + ".md"); err == nil {
		if err := os.WriteFile(out+".md", []byte(withTables(string(page), rs)), 0o644); err != nil {
			return err
		}
	}
	return os.WriteFile(out+".svg", []byte(chart(rs)), 0o644)
}

func load(path string) (rs runs, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &rs); err != nil || len(rs) == 0 {
		return nil, errors.Join(fmt.Errorf("%s holds no runs", path), err)
	}
	return rs, nil
}

func measure(program, trace, mooncake string) (rs runs, err error) {
	hasNIXL := exec.Command(program, "bench", "--transport=nixl", "--tokens=16", "--requests=1", "--arena=2MiB").Run() == nil
	for _, c := range cases {
		command := "kvhaul bench " + c.args
		switch {
		case strings.Contains(c.args, traceFile) && trace == "":
			fmt.Fprintf(os.Stderr, "skipped, for want of TRACE=FILE: %s\n", command)
			continue
		case strings.Contains(c.args, "nixl") && !hasNIXL:
			fmt.Fprintf(os.Stderr, "skipped, since nixl does not run here: %s\n", command)
			continue
		}
		fmt.Fprintln(os.Stderr, command)
		args := []string{"bench", "--json"}
		for arg := range strings.FieldsSeq(c.args) {
			args = append(args, strings.Replace(arg, traceFile, trace, 1))
		}
		var stdout bytes.Buffer
		cmd := exec.Command(program, args...)
		cmd.Stdout, cmd.Stderr = &stdout, os.Stderr
		r := run{Case: c.name, Command: command}
		if err := cmd.Run(); err != nil {
			return nil, fmt.Errorf("%s: %w", command, err)
		}
		if err := json.Unmarshal(stdout.Bytes(), &r.Report); err != nil {
			return nil, fmt.Errorf("%s: %w", command, err)
		}
		rs = append(rs, r)
		if c.name == small && hasNIXL { // right after the two cases that it is compared with
			direct, err := measureDirect(nixlAlone, nixlBenchmark)
			if err != nil {
				return nil, err
			}
			rs = append(rs, direct...)
		}
		if c.name == small && mooncake != "" {
			direct, err := measureDirect(mooncakeAlone, []string{mooncakeBenchmark}, mooncake)
			if err != nil {
				return nil, err
			}
			rs = append(rs, direct...)
		}
	}
	return rs, nil
}
