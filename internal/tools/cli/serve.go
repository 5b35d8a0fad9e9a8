package cli

import (
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/sidecar"
)

func serveCommand() *cobra.Command {
	var path string
	var exitWithStdin bool
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a host as an engine's sidecar",
		Long: `Serve runs one host and its plugins, and gives an engine an HTTP API on a unix socket.

SIGTERM or SIGINT refuses new requests, serves the live ones for up to
timeouts.drain, and exits 0. A further SIGINT ends the drain at once.`,
		Example: "  kvhaul init --model llama-3.1-8b -o kvhaul.yaml\n  kvhaul serve --config kvhaul.yaml",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return serve(cmd, path, exitWithStdin) },
	}
	configFlag(cmd, &path)
	cmd.Flags().BoolVar(&exitWithStdin, "exit-with-stdin", false, "shut down without draining when standard input ends")
	return cmd
}

func serve(cmd *cobra.Command, path string, exitWithStdin bool) error {
	config, err := loadConfig(path)
	if err != nil {
		return err
	}
	config.Logger = hclog.New(&hclog.LoggerOptions{
		Name: "kvhaul", Output: cmd.ErrOrStderr(), Level: hclog.LevelFromString(config.Log.Level), JSONFormat: config.Log.Format == "json",
	})

	// Neither a repeated SIGTERM nor a closed log pipe may skip the shutdown. The signals are
	// caught and dropped, because plugins would inherit signal.Ignore.
	dropped := make(chan os.Signal, 1)
	signal.Notify(dropped, syscall.SIGTERM, syscall.SIGPIPE)
	defer signal.Stop(dropped)

	// Cancelling running starts the drain, and cancelling draining cuts it short.
	running, stop := context.WithCancel(cmd.Context())
	defer stop()
	draining, abortDrain := context.WithCancel(context.WithoutCancel(running))
	defer abortDrain()
	if exitWithStdin {
		go func() { // a read of standard input cannot be interrupted, so this may last until the exit
			_, _ = io.Copy(io.Discard, cmd.InOrStdin())
			abortDrain()
			stop()
		}()
	}

	s, err := sidecar.Start(running, config)
	if err != nil && running.Err() != nil {
		config.Logger.Info("stopped while starting", "error", err)
		return nil
	} else if err != nil {
		return configUsageError(path, err)
	}
	<-running.Done()

	draining, restore := signal.NotifyContext(draining, syscall.SIGINT)
	defer restore()
	config.Logger.Info("shutting down")
	return s.Shutdown(draining)
}
