package cli

import (
	"errors"
	"io"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/host"
)

// defaultConfig is in the working directory.
const defaultConfig = "kvhaul.yaml"

func configFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVarP(path, "config", "c", defaultConfig, "the config `FILE`, in YAML or JSON")
	_ = cmd.MarkFlagFilename("config", "yaml", "yml", "json") // the flag is there
}

func loadConfig(path string) (host.Config, error) {
	config, err := host.LoadConfig(path)
	if err != nil {
		return config, usage(err)
	}
	return config, nil
}

// blameConfig marks err as a bad config if it is one, found only when the config was put to use.
func blameConfig(path string, err error) error {
	bad, ok := errors.AsType[*host.ConfigError](err)
	if !ok {
		return err
	}
	bad.File = path
	return usage(err)
}

func newLogger(config host.Log, out io.Writer) hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{
		Name: "kvhaul", Output: out, Level: hclog.LevelFromString(config.Level), JSONFormat: config.Format == "json",
	})
}
