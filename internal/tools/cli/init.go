package cli

import (
	"bytes"
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"text/template"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/tools/models"
)

//go:embed init.yaml.tmpl
var configTemplate string

func initCommand() *cobra.Command {
	var model, output string
	var cache host.Cache
	cmd := &cobra.Command{
		Use:   "init --model MODEL",
		Short: "Write a commented config for a model",
		Long: "Init prints a config for a preset, or for a model's Hugging Face config.json.\n" +
			"If it does not understand all of a model's cache, it fails and names the keys.\n\n" +
			"The presets are " + strings.Join(models.Names(), ", ") + ".",
		Example: "  kvhaul init --model llama-3.1-8b -o kvhaul.yaml\n" +
			"  kvhaul init --model ./Qwen3-32B/config.json --model-id Qwen/Qwen3-32B --tp-size 4 --tp-rank 1",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := describeModel(cmd, model, &cache); err != nil {
				return usage(err)
			}
			text, err := renderConfig(cache)
			if err != nil {
				return err
			}
			if output == "-" {
				_, err = cmd.OutOrStdout().Write(text)
				return err
			}
			return writeNew(output, text)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&model, "model", "", "a preset, or a config.json or its folder")
	flags.StringVar(&cache.Model, "model-id", "", "the name that hosts compare (default: the model's own)")
	flags.StringVar(&cache.DType, "dtype", "", "the dtype of the cache, but for its states (default: the model's)")
	flags.IntVar(&cache.Blocks, "blocks", 1024, "blocks in the cache; windows and states get a share")
	flags.IntVar(&cache.BlockSize, "block-size", 16, "tokens in a block")
	flags.IntVar(&cache.TPSize, "tp-size", 1, "tensor-parallel size")
	flags.IntVar(&cache.TPRank, "tp-rank", 0, "this host's rank")
	flags.StringVarP(&output, "output", "o", "-", "a new `FILE` to write in place of standard output")
	// These fail only for a flag that is not there.
	_ = cmd.MarkFlagRequired("model")
	_ = cmd.RegisterFlagCompletionFunc("model", cobra.FixedCompletions(models.Names(), cobra.ShellCompDirectiveDefault))
	return cmd
}

// describeModel fills in what the flags left of cache, and checks the whole.
func describeModel(cmd *cobra.Command, name string, cache *host.Cache) error {
	m, err := models.Lookup(name)
	if err != nil {
		if _, statErr := os.Stat(name); errors.Is(statErr, fs.ErrNotExist) {
			return fmt.Errorf("%w, and there is no such file", err)
		}
		var notes []string
		if m, notes, err = models.FromHuggingFace(name); err != nil {
			return err
		}
		if cache.Model == "" {
			notes = append(notes, fmt.Sprintf("the model is called %q, as it must be on every host; --model-id gives another name", m.ID))
		}
		for _, note := range notes {
			cmd.PrintErrln("note:", note)
		}
	}
	cache.Model, cache.DType = cmp.Or(cache.Model, m.ID), cmp.Or(cache.DType, m.DType)
	switch {
	case cache.DType == "":
		return fmt.Errorf("%s names no dtype: give one with --dtype", name)
	case min(cache.Blocks, cache.BlockSize, cache.TPSize) < 1:
		return errors.New("--blocks, --block-size and --tp-size must be at least 1")
	}
	if *cache = m.Cache(*cache); cache.Bytes() == 0 {
		return host.Config{Cache: *cache}.Validate()
	}
	return nil
}

func renderConfig(cache host.Cache) ([]byte, error) {
	var text bytes.Buffer
	err := template.Must(template.New("config").Parse(configTemplate)).Execute(&text, struct {
		host.Cache
		Tokens int
		Size   arena.Size
	}{cache, cache.Blocks * cache.BlockSize, arena.Size(cache.Bytes())})
	return text.Bytes(), err
}

func writeNew(path string, text []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists: remove it, or choose another file", path)
	} else if err != nil {
		return err
	}
	_, err = f.Write(text)
	return errors.Join(err, f.Close())
}
