// Command kvhaul runs the sidecar, and the tools that check and measure it.
package main

import (
	"context"
	"os"

	"github.com/kvhaul/kvhaul/internal/tools/cli"
)

func main() {
	os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
