package cli

import (
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/plugin/launch"
	"github.com/kvhaul/kvhaul/internal/tools/demo"
)

func demoCommand() *cobra.Command {
	var transport string
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Move a model's KV cache between two hosts, and kill a plugin on the way",
		Long: `Demo starts a prefill host and a decode host, moves requests of a real model's shape
between them, kills a plugin in mid-transfer, and carries on. It needs about 1.2 GiB
of memory.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			transport = strings.ToLower(transport)
			if _, err := launch.Find(transport, ""); err != nil {
				return usage(err)
			}
			program, err := os.Executable()
			if err != nil {
				return err
			}
			return demo.Run(cmd.Context(), program, transport, cmd.OutOrStdout())
		},
	}
	cmd.Flags().StringVar(&transport, "transport", "shm", "the transport's `name`")
	return cmd
}
