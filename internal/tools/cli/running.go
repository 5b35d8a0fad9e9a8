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

const defaultSocket = "kvhaul.sock"

// statusTimeout bounds the calls that a sidecar answers at once.
const statusTimeout = 5 * time.Second

// A running sidecar is what a command that operates one is given.
type running struct {
	*client.Client
	cmd    *cobra.Command
	status host.Status // when the command began
	asJSON bool
}

// A target is the flags that name a sidecar.
type target struct{ config, socket string }

func (t *target) define(cmd *cobra.Command) {
	configFlag(cmd, &t.config)
	cmd.Flags().StringVar(&t.socket, "socket", "", "the sidecar's socket (default: the config's, or "+defaultSocket+")")
	cmd.MarkFlagsMutuallyExclusive("config", "socket")
}

func (t *target) hasConfig(cmd *cobra.Command) bool {
	_, err := os.Stat(t.config)
	return t.socket == "" && (cmd.Flags().Changed("config") || !errors.Is(err, fs.ErrNotExist))
}

// engines returns the sidecars of running engines, unless the flags or the working directory name another.
func (t *target) engines(cmd *cobra.Command) []engineSidecar {
	if _, err := os.Stat(defaultSocket); err == nil || t.socket != "" || t.hasConfig(cmd) {
		return nil
	}
	return engineSidecars(cmd.Context())
}

func (t *target) findSocket(cmd *cobra.Command) (string, error) {
	if !t.hasConfig(cmd) {
		return cmp.Or(t.socket, defaultSocket), nil
	}
	config, err := loadConfig(t.config)
	return config.Socket, err
}

// onSidecar gives cmd the flags that name a running sidecar, and has it do work on that.
func onSidecar(cmd *cobra.Command, work func(s *running, args []string) error) *cobra.Command {
	var t target
	s := &running{cmd: cmd}
	t.define(cmd)
	jsonFlag(cmd, &s.asJSON)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if engines := t.engines(cmd); len(engines) > 0 {
			var sockets []string
			for _, e := range engines {
				sockets = append(sockets, e.config.Socket)
			}
			return usagef("name the sidecar with --socket. Those of running engines are %s", strings.Join(sockets, ", "))
		}
		socket, err := t.findSocket(cmd)
		if err != nil {
			return err
		}
		if err := s.connect(socket); err != nil {
			return err
		}
		defer s.Close()
		err = work(s, args)
		if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Code == api.Invalid {
			return usagef("refused: %s", refusal.Message)
		}
		return err
	}
	return cmd
}

// showing makes cmd one that only reads from a sidecar. If none is named, it shows all those of running engines.
func showing[T any](cmd *cobra.Command, read func(*running) (T, error), show func(io.Writer, T) error) *cobra.Command {
	var t target
	s := &running{cmd: cmd}
	t.define(cmd)
	jsonFlag(cmd, &s.asJSON)
	from := func(socket string) (result T, err error) {
		if err := s.connect(socket); err != nil {
			return result, err
		}
		defer s.Close()
		if result, err = read(s); err == nil && !s.asJSON {
			err = show(cmd.OutOrStdout(), result)
		}
		return result, err
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if engines := t.engines(cmd); len(engines) > 0 {
			return forEachEngine(cmd, engines, s.asJSON, func(e engineSidecar) (any, error) {
				result, err := from(e.config.Socket)
				if err != nil {
					return nil, err
				}
				return result, nil
			})
		}
		socket, err := t.findSocket(cmd)
		if err != nil {
			return err
		}
		result, err := from(socket)
		if err != nil || !s.asJSON {
			return err
		}
		return printJSON(cmd, result)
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
