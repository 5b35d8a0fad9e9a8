package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// An engineSidecar is one that the Python client has started, as the connectors for vLLM and SGLang do.
type engineSidecar struct {
	configFile string
	// config is read as plain JSON, so that a sidecar is found even while its overlay_file has a mistake.
	config struct {
		Socket     string `json:"socket"`
		PortOffset int    `json:"port_offset"`
		Cache      struct {
			Model string `json:"model"`
		} `json:"cache"`
	}
}

// engineSidecars finds this user's, in the folders that python/kvhaul/_folder.py makes.
//
// It passes over other users' folders even for root. A config names programs, and doctor runs them.
func engineSidecars(ctx context.Context) (found []engineSidecar) {
	parents := []string{"/tmp", "/dev/shm", filepath.Clean(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"))}
	slices.Sort(parents)
	for _, parent := range slices.Compact(parents) {
		folders, _ := filepath.Glob(filepath.Join(parent, "kvhaul-engine-*")) // a TMPDIR that is no valid pattern has none
		for _, folder := range folders {
			info, err := os.Lstat(folder)
			if err != nil || !info.IsDir() || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
				continue
			}
			e := engineSidecar{configFile: filepath.Join(folder, "config.json")}
			if text, err := os.ReadFile(e.configFile); err == nil && json.Unmarshal(text, &e.config) == nil && isListening(ctx, e.config.Socket) {
				found = append(found, e)
			}
		}
	}
	slices.SortStableFunc(found, func(a, b engineSidecar) int { return cmp.Compare(a.config.PortOffset, b.config.PortOffset) })
	return found
}

// isListening holds for a sidecar that is frozen too, but not for the socket of one that was killed.
func isListening(ctx context.Context, socket string) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

// forEachEngine does work for each sidecar, under a heading, and goes on if one fails. With asJSON it prints what the
// calls have returned, by socket.
func forEachEngine(cmd *cobra.Command, engines []engineSidecar, asJSON bool, work func(engineSidecar) (any, error)) error {
	results := map[string]any{}
	var failures []error
	for i, e := range engines {
		if !asJSON {
			fmt.Fprintf(cmd.OutOrStdout(), "%s== Worker %d of %s, at %s\n", "\n"[:min(i, 1)],
				e.config.PortOffset, safelog.Text(e.config.Cache.Model), safelog.Text(e.config.Socket))
		}
		result, err := work(e)
		if results[e.config.Socket] = result; err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", e.config.Socket, err))
		}
	}
	if asJSON {
		failures = append(failures, printJSON(cmd, map[string]any{"sidecars": results}))
	}
	return errors.Join(failures...)
}
