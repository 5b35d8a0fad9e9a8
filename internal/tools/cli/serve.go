package cli

import (
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"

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
	config.Logger = newLogger(config.Log, cmd.ErrOrStderr())

	// Neither a repeated SIGTERM nor the death of the log's reader may skip the shutdown.
	// These are caught and not ignored, which plugins would inherit.
	unheeded := make(chan os.Signal, 1)
	signal.Notify(unheeded, syscall.SIGTERM, syscall.SIGPIPE)
	defer signal.Stop(unheeded)

	// The end of running starts the drain, and the end of patience cuts it short.
	running, stop := context.WithCancel(cmd.Context())
	defer stop()
	patience, hurry := context.WithCancel(context.WithoutCancel(running))
	defer hurry()
	if exitWithStdin {
		go func() { // a read of standard input cannot be interrupted, so this may last until the exit
			_, _ = io.Copy(io.Discard, cmd.InOrStdin())
			hurry()
			stop()
		}()
	}

	s, err := sidecar.Start(running, config)
	if err != nil && running.Err() != nil {
		config.Logger.Info("stopped while starting", "error", err)
		return nil
	} else if err != nil {
		return blameConfig(path, err)
	}
	<-running.Done()

	patience, restore := signal.NotifyContext(patience, syscall.SIGINT)
	defer restore()
	config.Logger.Info("shutting down")
	return s.Shutdown(patience)
}
