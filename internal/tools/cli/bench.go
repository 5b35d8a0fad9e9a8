package cli

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/kvhaul/kvhaul/internal/tools/bench"
)

func benchCommand() *cobra.Command {
	var f benchFlags
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure transports against this machine's limit",
		Long: `Bench moves a model's KV cache between two processes in shuffled blocks, times each request from
the Pull call to its event, and verifies every byte outside the timing. In the same run it measures
the limit: what a bare copy or a bare TCP stream reaches on the same memory.`,
		Example: `  kvhaul bench
  kvhaul bench --transport tcp --model llama-3.1-70b --tp 8
  kvhaul bench --model qwen3.5-27b
  kvhaul bench --path ./kvhaul-plugin-acme --start-timeout 1m
  kvhaul bench --producer-tp 4 --consumer-block-size 64
  kvhaul bench --trace conversation_trace.jsonl --requests 200 --concurrency 8

  # On two machines, with one KVHAUL_SECRET:
  kvhaul bench --serve 10.0.0.1:5700
  kvhaul bench --connect 10.0.0.1:5700`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			local, err := f.local(cmd)
			switch {
			case err != nil:
				return usage(err)
			case f.child:
				return bench.ServeParent(cmd.Context(), local)
			case f.serve != "":
				return serveBench(cmd, f.serve, local)
			}
			options, workload, err := f.run(cmd, local)
			if err != nil {
				return usage(err)
			}
			return runBench(cmd, &f, options, workload)
		},
	}
	f.define(cmd)
	return cmd
}

func serveBench(cmd *cobra.Command, address string, local bench.Local) error {
	resolved, err := local.Resolve(address)
	if err != nil {
		return usage(err)
	}
	l, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return err
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "The producer's half is waiting on %s. Run `kvhaul bench --connect` on the other machine.\n", l.Addr())
	return bench.Serve(cmd.Context(), l, local)
}

func runBench(cmd *cobra.Command, f *benchFlags, options bench.Options, workload bench.Workload) error {
	report := bench.Report{Machine: bench.ThisMachine(), Workload: workload}
	var failures error
	for _, transport := range f.transports {
		var clearBar func()
		options.Progress, clearBar = benchProgress(cmd.ErrOrStderr(), transport)
		result, err := bench.Run(cmd.Context(), transport, options)
		clearBar()
		if result.Transport != "" {
			report.Results = append(report.Results, result)
		}
		switch {
		case cmd.Context().Err() != nil:
			return errors.New("interrupted")
		case optionalTransport(cmd, transport) && errors.Is(err, bench.ErrStart):
			fmt.Fprintln(cmd.ErrOrStderr(), "nixl does not start and is left out: --transport nixl says why")
		case err != nil:
			failures = errors.Join(failures, fmt.Errorf("%s: %w", transport, err))
		}
	}
	switch {
	case len(report.Results) == 0:
		return failures
	case f.asJSON:
		return errors.Join(failures, printJSON(cmd, report))
	}
	return errors.Join(failures, report.Print(cmd.OutOrStdout()))
}

// benchProgress draws a bar if w is a terminal.
func benchProgress(w io.Writer, transport string) (draw func(done, total int), erase func()) {
	if file, ok := w.(*os.File); !ok || !term.IsTerminal(int(file.Fd())) {
		return nil, func() {}
	}
	const width = 40
	draw = func(done, total int) {
		full := width * done / total
		fmt.Fprintf(w, "\r%-5s [%s%s] %3d%%", transport, strings.Repeat("#", full), strings.Repeat(" ", width-full), 100*done/total)
	}
	draw(0, 1)
	return draw, func() { fmt.Fprint(w, "\r\x1b[K") }
}

// childCommand returns the command that runs this program as the producer, with the per-side flags.
func (f *benchFlags) childCommand() ([]string, error) {
	self, err := os.Executable()
	each := func(flag string, values []string) (args []string) {
		for _, v := range values {
			args = append(args, flag+"="+v)
		}
		return args
	}
	command := []string{self, "bench", "--child", "--path=" + f.program.path, "--profile=" + f.profile, "--secret-file=" + f.secretFile}
	if f.program.start != 0 {
		command = append(command, "--start-timeout="+f.program.start.String())
	}
	return slices.Concat(command, each("--option", f.options), each("--env", f.env)), err
}
