package cli

import (
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
	"github.com/kvhaul/kvhaul/internal/tools/doctor"
)

func doctorCommand() *cobra.Command {
	var t target
	var peers []string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check a config on this machine, and say how to mend what is wrong",
		Long: `Doctor starts each of the config's plugins and moves verified bytes through it. It
checks the socket, the ports, memory, huge pages, limits and RDMA devices.

It does not allocate the config's arena, and can run beside the config's sidecar.
With no config, it checks those of the sidecars that vLLM or SGLang are running.
It exits 1 if a check fails, and 0 if there are only warnings.`,
		Example: "  kvhaul doctor --config kvhaul.yaml --peer prefill-0:5600",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, peer := range peers {
				if _, _, err := net.SplitHostPort(peer); err != nil {
					return usagef("--peer is %q, and must be host:port, such as 10.0.0.5:5600", peer)
				}
			}
			if engines := t.engines(cmd); len(engines) > 0 {
				return forEachEngine(cmd, engines, asJSON, func(e engineSidecar) (any, error) { return examine(cmd, e.configFile, peers, asJSON) })
			}
			if t.socket != "" {
				socket, _ := filepath.Abs(t.socket) // without a working directory, none matches
				engines := engineSidecars(cmd.Context())
				i := slices.IndexFunc(engines, func(e engineSidecar) bool { return e.config.Socket == socket })
				if i < 0 {
					return usagef("no engine of this user has a sidecar at %s: name that sidecar's config with --config", t.socket)
				}
				t.config = engines[i].configFile
			}
			result, err := examine(cmd, t.config, peers, asJSON)
			if asJSON && result != nil {
				return errors.Join(printJSON(cmd, result), err)
			}
			return err
		},
	}
	t.define(cmd)
	cmd.Flags().StringArrayVar(&peers, "peer", nil, "also check that the host at `ADDRESS` can be pulled from; may be repeated")
	jsonFlag(cmd, &asJSON)
	return cmd
}

// examine returns the findings, also if some are failures. Unless they are wanted as JSON, it prints each as it is made.
func examine(cmd *cobra.Command, path string, peers []string, asJSON bool) (result any, err error) {
	config, err := loadConfig(path)
	if err != nil {
		return nil, err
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
		return nil, errors.New("interrupted")
	}
	if failed > 0 {
		err = fmt.Errorf("%d of %d checks failed", failed, len(checks))
	}
	return map[string]any{"checks": checks}, err
}

func printFinding(out io.Writer, c doctor.Check) {
	fmt.Fprintf(out, "%-4s  %-14s  %s\n", c.Status, safelog.Text(c.Name), safelog.Text(c.Detail))
	if c.Fix != "" {
		fmt.Fprintf(out, "%22sfix: %s\n", "", safelog.Text(c.Fix))
	}
}
