package cli

import (
	"fmt"
	"regexp"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
)

// release is the version of a build that the go command could not tie to a tag.
const release = "0.1.0"

// pseudoVersion matches what the go command calls a commit with no tag, and captures the commit.
var pseudoVersion = regexp.MustCompile(`[-.]\d{14}-([0-9a-f]{12}(\+dirty)?)$`)

type version struct {
	Version  string `json:"version"`
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func (v version) String() string {
	return fmt.Sprintf("kvhaul %s (%s)", v.Version, strings.TrimSpace(v.Commit+" "+v.Go+" "+v.Platform))
}

func buildVersion() version {
	if info, ok := debug.ReadBuildInfo(); ok {
		return versionOf(info.Main.Version)
	}
	return versionOf("")
}

// versionOf interprets the module version that the go command stamped into the program.
func versionOf(stamp string) version {
	v := version{Version: release, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if m := pseudoVersion.FindStringSubmatch(stamp); m != nil {
		v.Commit = m[1]
	} else if tag, ok := strings.CutPrefix(stamp, "v"); ok {
		v.Version = tag
	}
	return v
}

func versionCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if asJSON {
				return printJSON(cmd, buildVersion())
			}
			_, err := fmt.Fprintln(cmd.OutOrStdout(), buildVersion())
			return err
		},
	}
	jsonFlag(cmd, &asJSON)
	return cmd
}
