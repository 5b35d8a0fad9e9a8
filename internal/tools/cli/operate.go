package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/host"
)

// changeTimeout is for a sidecar that has frozen. One that works is bounded by its timeouts.start.
const changeTimeout = 15 * time.Minute

func reloadCommand() *cobra.Command {
	return onSidecar(&cobra.Command{
		Use:   "reload",
		Short: "Have a running sidecar read its config and secrets again",
		Long: `Reload has a sidecar apply the config file that it was started with, as that is now.
No request fails for it. If the config is refused, nothing changes and the exit code is 2.`,
		Args: cobra.NoArgs,
	}, func(s *running, _ []string) error {
		return s.change(func(ctx context.Context) error {
			_, err := s.Reload(ctx)
			return err
		})
	})
}

func restartCommand() *cobra.Command {
	return onSidecar(&cobra.Command{
		Use:   "restart TRANSPORT",
		Short: "Replace one plugin's process in a running sidecar",
		Long: `Restart starts the transport's program anew, as after an upgrade, and lets the old process
finish its reads. If the new one cannot start, the old one stays and the exit code is 2.`,
		Example: "  kvhaul restart tcp",
		Args:    cobra.ExactArgs(1),
	}, func(s *running, args []string) error {
		return s.change(func(ctx context.Context) error { return s.RestartTransport(ctx, args[0]) })
	})
}

// change makes a call that may start plugins, and shows the transports afterwards.
func (s *running) change(call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(s.cmd.Context(), changeTimeout)
	defer cancel()
	if err := call(ctx); err != nil {
		return err
	}
	if err := s.refresh(); err != nil {
		return err
	}
	if s.asJSON {
		return printJSON(s.cmd, s.status)
	}
	table := newTable(s.cmd.OutOrStdout())
	table.transports(s.status)
	return table.Flush()
}

func drainCommand() *cobra.Command {
	var undo bool
	var wait time.Duration
	cmd := onSidecar(&cobra.Command{
		Use:     "drain",
		Short:   "Have a running sidecar refuse new requests and serve its live ones",
		Example: "  kvhaul drain --wait 1m\n  kvhaul drain --undo",
		Args:    cobra.NoArgs,
	}, func(s *running, _ []string) error {
		ctx, cancel := s.quickly()
		defer cancel()
		if err := s.SetDraining(ctx, !undo); err != nil {
			return err
		}
		return s.awaitIdle(wait)
	})
	cmd.Flags().BoolVar(&undo, "undo", false, "take new requests again")
	cmd.Flags().DurationVar(&wait, "wait", 0, "wait up to this long for the live requests to end, and fail if they have not")
	cmd.MarkFlagsMutuallyExclusive("undo", "wait")
	return cmd
}

func (s *running) awaitIdle(wait time.Duration) error {
	for deadline := time.Now().Add(wait); ; time.Sleep(50 * time.Millisecond) {
		if err := s.refresh(); err != nil {
			return err
		}
		if s.status.Live == (host.Live{}) || !time.Now().Before(deadline) {
			break
		}
	}
	live := s.status.Live
	if wait > 0 && live != (host.Live{}) {
		return fmt.Errorf("it is drained, but after %s it still has %s: see `kvhaul requests`", wait, describeLive(live))
	}
	if s.asJSON {
		return printJSON(s.cmd, s.status)
	}
	_, err := fmt.Fprintf(s.cmd.OutOrStdout(), "%s, with %s\n", stateOf(s.status), describeLive(live))
	return err
}
