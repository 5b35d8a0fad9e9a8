package cli

import (
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
	"github.com/kvhaul/kvhaul/internal/tools/doctor"
)

func doctorCommand() *cobra.Command {
	var path string
	var peers []string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check a config on this machine, and say how to mend what is wrong",
		Long: `Doctor starts each of the config's plugins and moves verified bytes through it. It
checks the socket, the ports, memory, huge pages, limits and RDMA devices.

It does not allocate the config's arena, and can run beside the config's sidecar.
It exits 1 if a check fails, and 0 if there are only warnings.`,
		Example: "  kvhaul doctor --config kvhaul.yaml --peer prefill-0:5600",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, peer := range peers {
				if _, _, err := net.SplitHostPort(peer); err != nil {
					return usagef("--peer is %q, and must be host:port, such as 10.0.0.5:5600", peer)
				}
			}
			config, err := loadConfig(path)
			if err != nil {
				return err
			}
			var checks []doctor.Check
			failed := 0
			for check := range doctor.Examine(cmd.Context(), config, peers) {
				checks = append(checks, check)
				if check.Status == doctor.Fail {
					failed++
				}
				if !asJSON {
					printFinding(cmd.OutOrStdout(), check)
				}
			}
			if cmd.Context().Err() != nil {
				return errors.New("interrupted")
			}
			if asJSON {
				if err := printJSON(cmd, map[string]any{"checks": checks}); err != nil {
					return err
				}
			}
			if failed > 0 {
				return fmt.Errorf("%d of %d checks failed", failed, len(checks))
			}
			return nil
		},
	}
	configFlag(cmd, &path)
	cmd.Flags().StringArrayVar(&peers, "peer", nil, "also check that the host at `ADDRESS` can be pulled from; may be repeated")
	jsonFlag(cmd, &asJSON)
	return cmd
}

func printFinding(out io.Writer, c doctor.Check) {
	fmt.Fprintf(out, "%-4s  %-14s  %s\n", c.Status, safelog.Text(c.Name), safelog.Text(c.Detail))
	if c.Fix != "" {
		fmt.Fprintf(out, "%22sfix: %s\n", "", safelog.Text(c.Fix))
	}
}
