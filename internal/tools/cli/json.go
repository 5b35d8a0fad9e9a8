package cli

import (
	"encoding/json"

	"github.com/spf13/cobra"
)

// jsonFlag gives cmd the flag --json.
func jsonFlag(cmd *cobra.Command, asJSON *bool) {
	cmd.Flags().BoolVar(asJSON, "json", false, "print the result as one JSON value")
}

// printJSON writes a command's whole result.
func printJSON(cmd *cobra.Command, result any) error {
	out := json.NewEncoder(cmd.OutOrStdout())
	out.SetEscapeHTML(false)
	out.SetIndent("", "  ")
	return out.Encode(result)
}
