package rig

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/tempdir"
)

// Files are the paths of one host. Several hosts may share a Dir.
type Files struct{ Dir, Config, Socket, Log string }

// NewFiles names the files of a host in dir, and makes TempDir(dir).
func NewFiles(dir, name string) (Files, error) {
	base := filepath.Join(dir, name)
	return Files{Dir: dir, Config: base + ".yaml", Socket: base + ".sock", Log: base + ".log"}, os.MkdirAll(TempDir(dir), 0o700)
}

// NewDir makes a folder for hosts, in which sockets' paths stay within the kernel's 108 bytes.
func NewDir(prefix string) (string, error) { return tempdir.Make(prefix) }

// TempDir is where the hosts that were started in dir keep their temporary files.
func TempDir(dir string) string { return filepath.Join(dir, "tmp") }

// Command returns a kvhaul command line, such as "kvhaul serve", set to run on the host's files.
func (f Files) Command(ctx context.Context, line ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, line[0], slices.Concat(line[1:], []string{"--config", f.Config})...)
	cmd.Env = append(os.Environ(), "TMPDIR="+TempDir(f.Dir))
	return cmd
}

// WriteConfig writes a config file. In a host.Config a zero field means "the default" but a file
// may refuse it, so it is left out. Any other value, such as a map, is written as it is.
func (f Files) WriteConfig(config any) error {
	var root yaml.Node
	if err := root.Encode(config); err != nil {
		return err
	}
	if _, ok := config.(host.Config); ok {
		dropZeros(&root)
	}
	text, err := yaml.Marshal(&root)
	if err != nil {
		return err
	}
	return os.WriteFile(f.Config, text, 0o600)
}

func dropZeros(n *yaml.Node) {
	if n.Kind != yaml.MappingNode {
		for _, item := range n.Content {
			dropZeros(item)
		}
		return
	}
	var kept []*yaml.Node
	for pair := range slices.Chunk(n.Content, 2) {
		key, value := pair[0], pair[1]
		if key.Value != "env" && key.Value != "options" { // in these, an empty value means something
			dropZeros(value)
		}
		zero := value.Value == "" || value.Value == "0s" || value.Tag == "!!int" && value.Value == "0"
		if len(value.Content) > 0 || !zero {
			kept = append(kept, key, value)
		}
	}
	n.Content = kept
}
