package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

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

// configUsageError marks err as bad usage if it is a config error that showed only at startup.
func configUsageError(path string, err error) error {
	bad, ok := errors.AsType[*host.ConfigError](err)
	if !ok {
		return err
	}
	bad.File = path
	return usage(err)
}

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

// pluginFlags are --option and --env, for a command that runs one transport.
type pluginFlags struct{ options, env []string }

func (f *pluginFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar(&f.options, "option", nil, "give the plugin the option `K=V`; may be repeated")
	cmd.Flags().StringArrayVar(&f.env, "env", nil, "set `K=V` in the plugin's environment; may be repeated")
}

func (f *pluginFlags) parse() (options, env map[string]string, err error) {
	if options, err = keyValues("--option", f.options); err == nil {
		env, err = keyValues("--env", f.env)
	}
	return options, env, err
}

func keyValues(flag string, pairs []string) (map[string]string, error) {
	values := map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" {
			return nil, fmt.Errorf("%s %s: give it as K=V", flag, pair)
		}
		values[key] = value
	}
	return values, nil
}
