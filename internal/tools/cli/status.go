package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/sidecar/client"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const statusTimeout = 5 * time.Second

func statusCommand() *cobra.Command {
	var path, socket string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a running sidecar's transports, peers and requests",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if _, err := os.Stat(path); socket == "" && (cmd.Flags().Changed("config") || !errors.Is(err, fs.ErrNotExist)) {
				config, err := loadConfig(path)
				if err != nil {
					return err
				}
				socket = config.Socket
			}
			status, err := fetchStatus(cmd.Context(), cmp.Or(socket, "kvhaul.sock"))
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd, status)
			}
			return printStatus(cmd.OutOrStdout(), status)
		},
	}
	configFlag(cmd, &path)
	cmd.Flags().StringVar(&socket, "socket", "", "the sidecar's socket (default: the config's, or kvhaul.sock)")
	cmd.MarkFlagsMutuallyExclusive("config", "socket")
	jsonFlag(cmd, &asJSON)
	return cmd
}

func fetchStatus(ctx context.Context, socket string) (host.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	status, err := client.Status(ctx, socket)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = fmt.Errorf("no sidecar answers at %s (%w): start `kvhaul serve`, or name its socket with --socket", socket, failed.Err)
	}
	return status, err
}

func printStatus(out io.Writer, s host.Status) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	// Plugins and peers wrote some of the cells.
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(safelog.Text(cell), "-")
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}

	state, pages := "serving", "huge pages"
	if s.Draining {
		state = "draining"
	}
	if !s.HugePages {
		pages = "small pages: " + s.HugePagesDetail
	}
	row("Name", s.Name)
	row("State", state)
	row("Address", s.Address)
	row("Incarnation", s.Incarnation)
	row("Arena", fmt.Sprintf("%s on %s", arena.Size(s.ArenaBytes), pages))
	row("Live", fmt.Sprintf("%d offers, %d holds, %d pulls", s.Live.Offers, s.Live.Holds, s.Live.Pulls))

	row()
	row("TRANSPORT", "STATE", "PID", "RESTARTS", "VERSION", "DETAIL")
	for _, t := range s.Transports {
		pid := ""
		if t.PID != 0 {
			pid = strconv.Itoa(t.PID)
		}
		row(t.Name, t.State, pid, strconv.Itoa(t.Restarts), t.Version, t.Detail)
	}
	if len(s.Peers) > 0 {
		row()
		row("PEER", "NAME", "TRANSPORT", "DETAIL")
	}
	for _, p := range s.Peers {
		row(p.Address, p.Name, p.Transport, p.Detail)
	}
	return table.Flush()
}
