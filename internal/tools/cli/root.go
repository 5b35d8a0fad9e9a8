// Package cli is the kvhaul command, with a file for each subcommand.
//
// A subcommand does its work in RunE, under cmd.Context(), which ends on SIGINT or SIGTERM. Its
// result goes to cmd.OutOrStdout(), and logs and progress to cmd.ErrOrStderr(). An error that it
// returns is printed and exits 1, or 2 if it came from [usage] or [usagef].
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/memory/quota"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	exitOK     = 0
	exitFailed = 1 // the work or a check failed
	exitUsage  = 2 // bad usage or a bad config
)

const leastTasks = 4

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:           "kvhaul",
		Short:         "Move LLM KV caches from prefill to decode",
		Version:       buildVersion().String(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("{{.Version}}\n")
	root.AddCommand(
		benchCommand(),
		chaosCommand(),
		conformCommand(),
		demoCommand(),
		initCommand(),
		doctorCommand(),
		serveCommand(),
		statusCommand(),
		requestsCommand(),
		reloadCommand(),
		restartCommand(),
		drainCommand(),
		versionCommand(),
	)
	return root
}

// Run runs the command with args, which leave out the program's name, and returns its exit code.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	// Go ends a program that cannot start a thread, and it takes two just to wait for signals.
	if spare, where := quota.Tasks(); spare < leastTasks {
		fmt.Fprintf(stderr, "kvhaul: every command needs %d more tasks (threads), and a host about %d for each process, but %s leaves %d: raise it\n",
			leastTasks, quota.TasksPerProcess(), where, spare)
		return exitFailed
	}
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	root := newRoot()
	root.SetArgs(append([]string{}, args...)) // cobra reads os.Args in place of nil
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	// Whatever cobra refuses before a command's work begins is bad usage.
	began := false
	for _, cmd := range root.Commands() {
		if work := cmd.RunE; work != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				began = true
				return work(cmd, args)
			}
		}
	}

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitOK
	}
	message := fmt.Sprintf("kvhaul: %s\n", strings.TrimSpace(err.Error()))
	if !began {
		message += fmt.Sprintf("Run '%s --help' for usage.\n", cmd.CommandPath())
	}
	if cmd.Name() == "serve" { // its exit must not wait for a log, while the others may be writing to a pager
		var last safelog.Queue
		last.Put(func() { fmt.Fprint(stderr, message) })
		last.Flush()
	} else {
		fmt.Fprint(stderr, message)
	}
	if !began || errors.As(err, new(usageError)) {
		return exitUsage
	}
	return exitFailed
}

type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

// usage marks err as bad usage or a bad config.
func usage(err error) error { return usageError{err} }

func usagef(format string, args ...any) error { return usage(fmt.Errorf(format, args...)) }
