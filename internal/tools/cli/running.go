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
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/sidecar/client"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// statusTimeout bounds the calls that a sidecar answers at once.
const statusTimeout = 5 * time.Second

// A running sidecar is what a command that operates one is given.
type running struct {
	*client.Client
	cmd    *cobra.Command
	status host.Status // when the command began
	asJSON bool
}

// onSidecar gives cmd the flags that name a running sidecar, and has it do work on that.
func onSidecar(cmd *cobra.Command, work func(s *running, args []string) error) *cobra.Command {
	var path, socket string
	s := &running{cmd: cmd}
	configFlag(cmd, &path)
	cmd.Flags().StringVar(&socket, "socket", "", "the sidecar's socket (default: the config's, or kvhaul.sock)")
	cmd.MarkFlagsMutuallyExclusive("config", "socket")
	jsonFlag(cmd, &s.asJSON)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if _, err := os.Stat(path); socket == "" && (cmd.Flags().Changed("config") || !errors.Is(err, fs.ErrNotExist)) {
			config, err := loadConfig(path)
			if err != nil {
				return err
			}
			socket = config.Socket
		}
		if err := s.connect(cmp.Or(socket, "kvhaul.sock")); err != nil {
			return err
		}
		defer s.Close()
		err := work(s, args)
		if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Code == api.Invalid {
			return usagef("refused: %s", refusal.Message)
		}
		return err
	}
	return cmd
}

func (s *running) connect(socket string) (err error) {
	if len(socket) > sidecar.MaxAddress {
		return usagef("the socket's path has %d bytes, and Linux allows %d: name it from a folder nearer to it", len(socket), sidecar.MaxAddress)
	}
	ctx, cancel := s.quickly()
	defer cancel()
	s.Client, s.status, err = client.Operate(ctx, socket)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = fmt.Errorf("no sidecar answers at %s (%w): start `kvhaul serve`, or name its socket with --socket", socket, failed.Err)
	}
	return err
}

func (s *running) quickly() (context.Context, context.CancelFunc) {
	return context.WithTimeout(s.cmd.Context(), statusTimeout)
}

func (s *running) refresh() (err error) {
	ctx, cancel := s.quickly()
	defer cancel()
	s.status, err = s.Status(ctx)
	return err
}

// A table's cells may have been written by plugins, peers and engines.
type table struct{ *tabwriter.Writer }

func newTable(out io.Writer) table { return table{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)} }

func (t table) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = cmp.Or(safelog.Text(cell), "-")
	}
	fmt.Fprintln(t, strings.Join(cells, "\t"))
}
