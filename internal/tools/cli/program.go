package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/plugin/launch"
)

// programFlags let chaos and bench run a plugin that is not installed, or that starts slowly.
type programFlags struct {
	path  string
	start time.Duration
}

func (f *programFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.path, "path", "", "the plugin's `program`, if it is not found by name")
	cmd.Flags().DurationVar(&f.start, "start-timeout", 0, "how long a plugin may take to start (default 10s)")
}

// find returns the transport's name and program. If the command line has only a path, the name is
// what follows kvhaul-plugin- in it.
func (f programFlags) find(cmd *cobra.Command, name string) (_, path string, err error) {
	if f.path != "" && !cmd.Flags().Changed("transport") {
		if info, err := os.Stat(f.path); err == nil && !info.IsDir() {
			var named bool
			if name, named = strings.CutPrefix(filepath.Base(f.path), "kvhaul-plugin-"); !named {
				name = "plugin"
			}
		}
	}
	name = strings.ToLower(name)
	path, err = launch.Find(name, f.path)
	return name, path, err
}

func (f programFlags) checkStart(cmd *cobra.Command) error {
	if cmd.Flags().Changed("start-timeout") && (f.start < 100*time.Millisecond || f.start > time.Hour) {
		return fmt.Errorf("--start-timeout is %s, and must be from 100ms to 1h", f.start)
	}
	return nil
}
