package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/conformance"
	"github.com/kvhaul/kvhaul/internal/plugin/attach"
	"github.com/kvhaul/kvhaul/internal/plugin/launch"
)

type conformFlags struct {
	pluginFlags
	run, waive                              []string
	timeout                                 time.Duration
	junit, attach, attachAs                 string
	json, list, verbose, thorough, failFast bool
}

func conformCommand() *cobra.Command {
	var f conformFlags
	cmd := &cobra.Command{
		Use:   "conform PROGRAM",
		Short: "Check that a plugin keeps the transport contract",
		Long: `Check that a plugin keeps the transport contract.

The checks run several processes of PROGRAM on loopback, and freeze and kill them.
PROGRAM is a path, or a transport's name, which is looked for as a host would.`,
		Example: `  kvhaul conform ./kvhaul-plugin-acme
  kvhaul conform tcp --option streams=4 --run late-write --junit report.xml`,
		RunE: func(cmd *cobra.Command, args []string) error {
			checks, err := pickChecks(f.run)
			switch {
			case err != nil:
				return usage(err)
			case f.list:
				return listChecks(cmd, checks, f.json)
			case f.attach != "" && len(checks) != 1:
				return usagef("a plugin under a debugger lasts for one check: pick that with --run")
			case f.attach == "" && f.attachAs != "":
				return usagef("--attach-as needs --attach")
			case f.attach != "" && !attach.IsSocket(f.attach):
				return usagef("--attach: %s is no socket: first run the plugin with --debug %[1]s", f.attach)
			case len(args) != 1:
				return usagef("conform takes one plugin program, such as ./kvhaul-plugin-acme, and was given %d", len(args))
			}
			config, err := f.config(args[0])
			if err != nil {
				return usage(err)
			}
			return f.conform(cmd, config, checks)
		},
	}
	flags := cmd.Flags()
	f.define(cmd)
	flags.StringSliceVar(&f.run, "run", nil, "run only these `checks`: names or regular expressions, separated by commas")
	flags.StringSliceVar(&f.waive, "waive", nil, "do not run these `checks`, whose rules the backend cannot keep, and say so in the report")
	flags.BoolVar(&f.thorough, "thorough", false, "wait and repeat for some minutes")
	flags.BoolVar(&f.failFast, "fail-fast", false, "stop at the first failure")
	flags.DurationVar(&f.timeout, "timeout", conformance.DefaultTimeout, "the longest wait for any one answer of the plugin")
	flags.StringVar(&f.junit, "junit", "", "also write the report as JUnit XML to `file`")
	flags.StringVar(&f.attach, "attach", "", "for one of the check's plugins, use the one that waits at this `socket` under a debugger")
	flags.StringVar(&f.attachAs, "attach-as", "", "with --attach, the first plugin whose name has this `word`, such as reader or source")
	flags.BoolVar(&f.list, "list", false, "list the checks and their rules, and run none")
	flags.BoolVarP(&f.verbose, "verbose", "v", false, "show what the plugin prints")
	jsonFlag(cmd, &f.json)
	return cmd
}

// pickChecks returns the checks that any of the patterns picks. A check's name picks that one alone.
func pickChecks(patterns []string) ([]conformance.Check, error) {
	all := conformance.Checks()
	if len(patterns) == 0 {
		return all, nil
	}
	picked := map[string]bool{}
	for _, pattern := range patterns {
		if slices.ContainsFunc(all, func(c conformance.Check) bool { return c.Name == pattern }) {
			picked[pattern] = true
			continue
		}
		re, err := regexp.Compile("(?i)" + pattern)
		if err != nil {
			return nil, fmt.Errorf("--run %s: %w", pattern, err)
		}
		found := false
		for _, c := range all {
			if re.MatchString(c.Name) {
				picked[c.Name], found = true, true
			}
		}
		if !found {
			return nil, fmt.Errorf("--run %s matches no check: --list shows them", pattern)
		}
	}
	return slices.DeleteFunc(all, func(c conformance.Check) bool { return !picked[c.Name] }), nil
}

func listChecks(cmd *cobra.Command, checks []conformance.Check, asJSON bool) error {
	if asJSON {
		return printJSON(cmd, map[string]any{"checks": checks})
	}
	for _, c := range checks {
		if c.Waivable {
			c.Rule += " (It can be waived.)"
		}
		fmt.Fprintf(cmd.OutOrStdout(), "%-18s  %s\n", c.Name, c.Rule)
	}
	return nil
}

func (f conformFlags) config(program string) (c conformance.Config, err error) {
	if c.Timeout = f.timeout; c.Timeout <= 0 {
		return c, fmt.Errorf("--timeout is %s, and must be positive", c.Timeout)
	}
	c.Thorough, c.Attach, c.AttachAs = f.thorough, f.attach, f.attachAs
	for _, name := range f.waive {
		c.Waive = append(c.Waive, strings.ToLower(strings.TrimSpace(name)))
	}
	if err := conformance.ValidateWaivers(c.Waive); err != nil {
		return c, fmt.Errorf("--waive: %w", err)
	}
	if c.Options, c.Env, err = f.parse(); err != nil {
		return c, err
	}
	c.Path, err = findProgram(program)
	return c, err
}

// findProgram takes a path or, where there is no such file, the name of a transport.
func findProgram(program string) (string, error) {
	info, err := os.Stat(program)
	switch {
	case err == nil && !info.IsDir():
		return launch.Find("", program)
	case program != "" && !strings.Contains(program, "/"):
		return launch.Find(strings.ToLower(strings.TrimPrefix(program, "kvhaul-plugin-")), "")
	case err == nil:
		return "", fmt.Errorf("%s is a folder: build the plugin, and name its program", program)
	}
	return "", fmt.Errorf("finding the plugin's program: %w", err)
}

func (f conformFlags) conform(cmd *cobra.Command, config conformance.Config, checks []conformance.Check) (err error) {
	report := conformance.Report{Program: config.Path, Thorough: config.Thorough}
	if f.junit != "" {
		file, createErr := os.Create(f.junit) // now, so that a bad path does not cost a whole run
		if createErr != nil {
			return usagef("--junit: %w", createErr)
		}
		defer func() { err = errors.Join(err, report.WriteJUnit(file), file.Close()) }()
	}
	table, pluginOutput := cmd.OutOrStdout(), io.Discard
	if f.json {
		table = cmd.ErrOrStderr()
	}
	if f.verbose {
		pluginOutput = cmd.ErrOrStderr()
	}
	log := hclog.New(&hclog.LoggerOptions{Output: pluginOutput, Level: hclog.Debug})

	fmt.Fprintln(table, conformance.TableHead)
	began := time.Now()
	report.Checks = f.runChecks(cmd.Context(), conformance.NewSuite(config), checks, log, table)
	report.Seconds = time.Since(began).Round(time.Millisecond).Seconds()
	if cmd.Context().Err() != nil {
		return fmt.Errorf("interrupted after %d of %d checks", len(report.Checks), len(checks))
	}
	fmt.Fprintf(table, "\n%s\n", report.Summary())

	if f.json {
		if err := printJSON(cmd, report); err != nil {
			return err
		}
	}
	if failed := report.Count(conformance.Fail); failed > 0 {
		return fmt.Errorf("%s failed %d of %d checks", config.Path, failed, len(report.Checks))
	}
	return nil
}

// runChecks prints each result as it comes, and returns them in the checks' order. A check that is
// cut short has none.
func (f conformFlags) runChecks(ctx context.Context, suite *conformance.Suite, checks []conformance.Check, log hclog.Logger, table io.Writer) (results []conformance.Result) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var mu sync.Mutex
	ended := map[string]conformance.Result{}
	conformance.Each(checks, func(check conformance.Check) {
		if ctx.Err() != nil {
			return
		}
		result := suite.Run(ctx, check, log)
		mu.Lock()
		defer mu.Unlock()
		if ctx.Err() != nil {
			return
		}
		ended[check.Name] = result
		fmt.Fprintln(table, result.Row())
		if f.failFast && result.Status == conformance.Fail {
			stop()
		}
	})
	for _, check := range checks {
		if result, ok := ended[check.Name]; ok {
			results = append(results, result)
		}
	}
	return results
}
