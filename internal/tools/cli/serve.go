package cli

import (
	"cmp"
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

type serveFlags struct {
	path, listen, advertise string
	exitWithStdin           bool
}

func (f serveFlags) load() (host.Config, error) {
	config, err := loadConfig(f.path)
	config.Listen, config.Advertise = cmp.Or(f.listen, config.Listen), cmp.Or(f.advertise, config.Advertise)
	return config, err
}

func serveCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a host as an engine's sidecar",
		Long: `Serve runs one host and its plugins, and gives an engine an HTTP API on a unix socket.

SIGHUP reloads the config. SIGTERM or SIGINT refuses new requests, serves the live
ones for up to timeouts.drain, and exits 0. A further SIGINT ends the drain at once.`,
		Example: "  kvhaul init --model llama-3.1-8b -o kvhaul.yaml\n  kvhaul serve --config kvhaul.yaml",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return serve(cmd, f) },
	}
	configFlag(cmd, &f.path)
	cmd.Flags().StringVar(&f.listen, "listen", "", "listen on this `ADDRESS`, in place of the config's")
	cmd.Flags().StringVar(&f.advertise, "advertise", "", "put this `ADDRESS` in tickets, in place of the config's (a wildcard that needs it must come by --listen)")
	cmd.Flags().BoolVar(&f.exitWithStdin, "exit-with-stdin", false, "shut down without draining when standard input ends")
	return cmd
}

func serve(cmd *cobra.Command, f serveFlags) error {
	// A reload that is asked for during the start follows it, since the file may have been read by then.
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)
	defer signal.Stop(reloads)
	config, err := f.load()
	if err != nil {
		return err
	}
	log := safelog.NewQueued(hclog.New(&hclog.LoggerOptions{
		Name: "kvhaul", Output: cmd.ErrOrStderr(), Level: hclog.LevelFromString(config.Log.Level), JSONFormat: config.Log.Format == "json",
	}))
	config.Logger = log

	// Neither a repeated SIGTERM nor a closed log pipe may skip the shutdown. The signals are
	// caught and dropped, because plugins would inherit signal.Ignore.
	dropped := make(chan os.Signal, 1)
	signal.Notify(dropped, syscall.SIGTERM, syscall.SIGPIPE)
	defer signal.Stop(dropped)
	defer log.Flush()

	// Cancelling running starts the drain, and cancelling draining cuts it short.
	running, stop := context.WithCancel(cmd.Context())
	defer stop()
	draining, abortDrain := context.WithCancel(context.WithoutCancel(running))
	defer abortDrain()
	if f.exitWithStdin {
		go func() { // a read of standard input cannot be interrupted, so this may last until the exit
			_, _ = io.Copy(io.Discard, cmd.InOrStdin())
			abortDrain()
			stop()
		}()
	}

	s, err := sidecar.Start(running, config, f.load)
	if err != nil && running.Err() != nil {
		config.Logger.Info("stopped while starting", "error", err)
		return nil
	} else if err != nil {
		return configUsageError(f.path, err)
	}
	go func() { // a file system that hangs must not hold up the exit, so nothing waits for this
		for {
			select {
			case <-reloads:
				_ = s.Reload() // it is logged
			case <-running.Done():
				return
			}
		}
	}()
	<-running.Done()

	draining, restore := signal.NotifyContext(draining, syscall.SIGINT)
	defer restore()
	config.Logger.Info("shutting down")
	return s.Shutdown(draining)
}
