package cli

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/tools/chaos"
)

type chaosFlags struct {
	pluginFlags
	program   programFlags
	transport string
	only      []string
	faults    int
	seed      uint64
	stall     time.Duration
	json      bool
}

func chaosCommand() *cobra.Command {
	var f chaosFlags
	cmd := &cobra.Command{
		Use:   "chaos",
		Short: "Break hosts and plugins under load, and check every promise",
		Long: `Chaos starts nine hosts on loopback, keeps requests moving between them, and injects
faults into reads that are half done. It checks every byte and every event, and
exits 1 if a promise is broken. It needs about 1 GiB of memory.

The faults are:
  ` + strings.Join(chaos.KindNames(), "\n  "),
		Example: `  kvhaul chaos --transport tcp --faults 2000 --seed 1
  kvhaul chaos --path ./kvhaul-plugin-acme --start-timeout 1m --option device=0`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !cmd.Flags().Changed("seed") {
				f.seed = uint64(rand.Uint32())
			}
			options, err := f.campaign(cmd)
			if err != nil {
				return usage(err)
			}
			return runChaos(cmd, options, f.json)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.transport, "transport", "shm", "the transport's `name`")
	f.program.define(cmd)
	f.define(cmd)
	flags.IntVar(&f.faults, "faults", 40, "how many faults to inject")
	flags.Uint64Var(&f.seed, "seed", 0, "decides the faults' order and targets (default random)")
	flags.StringSliceVar(&f.only, "only", nil, "inject only these `faults`, separated by commas")
	flags.DurationVar(&f.stall, "stall", chaos.DefaultStall, "the hosts' stall time: raise it on a slow or busy machine")
	jsonFlag(cmd, &f.json)
	return cmd
}

func (f chaosFlags) campaign(cmd *cobra.Command) (o chaos.Options, err error) {
	o = chaos.Options{Faults: f.faults, Seed: f.seed, Stall: f.stall, Start: f.program.start}
	if err := f.program.checkStart(cmd); err != nil {
		return o, err
	}
	if f.faults < 0 || f.faults > 1e6 {
		return o, fmt.Errorf("--faults is %d, and must be from 0 to 1000000", f.faults)
	}
	if f.stall < 100*time.Millisecond || f.stall > time.Hour {
		return o, fmt.Errorf("--stall is %s, and must be from 100ms to 1h", f.stall)
	}
	if o.Kinds, err = chaos.Kinds(f.only...); err != nil {
		return o, err
	}
	t := &o.Transport
	if t.Options, t.Env, err = f.parse(); err != nil {
		return o, err
	}
	t.Name, t.Path, err = f.program.find(cmd, f.transport)

	log := cmd.ErrOrStderr()
	o.Broken = func(what string) { fmt.Fprintln(log, "BROKEN:", what) }
	o.Progress = func(done int) {
		if done%min(max(f.faults/10, 10), 100) == 0 {
			fmt.Fprintf(log, "%d of %d faults\n", done, f.faults)
		}
	}
	return o, err
}

func runChaos(cmd *cobra.Command, o chaos.Options, asJSON bool) (err error) {
	if o.Program, err = os.Executable(); err != nil {
		return err
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "injecting %d faults on %s with seed %d\n", o.Faults, o.Transport.Name, o.Seed)
	report, err := chaos.Run(cmd.Context(), o)
	if err != nil {
		return err
	}
	if !asJSON {
		report.Print(cmd.OutOrStdout())
	} else if err := printJSON(cmd, report); err != nil {
		return err
	}
	switch {
	case !report.Kept():
		return errors.New("a promise was broken: " + report.Broken[0])
	case report.Faults < o.Faults && cmd.Context().Err() == nil:
		return fmt.Errorf("only %d of %d faults could be injected: the report says why", report.Faults, o.Faults)
	case report.Faults < o.Faults:
		return fmt.Errorf("interrupted after %d of %d faults", report.Faults, o.Faults)
	}
	return nil
}
