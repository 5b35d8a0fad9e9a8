package cli

import (
	"cmp"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/memory/arena"
)

func statusCommand() *cobra.Command {
	return showing(&cobra.Command{
		Use:   "status",
		Short: "Show a running sidecar's transports, peers and requests",
		Args:  cobra.NoArgs,
	}, func(s *running) (host.Status, error) { return s.status, nil }, printStatus)
}

func printStatus(out io.Writer, s host.Status) error {
	table := newTable(out)
	row := table.row

	pages := "huge pages"
	if !s.HugePages {
		pages = "small pages: " + s.HugePagesDetail
	}
	row("Name", s.Name)
	row("State", stateOf(s))
	row("Address", s.Address)
	row("Incarnation", s.Incarnation)
	row("Arena", fmt.Sprintf("%s on %s", arena.Size(s.ArenaBytes), pages))
	row("Engine", cmp.Or(s.Engine, "none attached"))
	row("Live", describeLive(s.Live))
	for _, warning := range s.Warnings {
		row("Warning", warning)
	}

	if len(s.Groups) > 1 {
		row()
		row("GROUP", "OFFSET", "SIZE")
		for _, g := range s.Groups {
			row(g.Name, strconv.Itoa(g.Offset), arena.Size(g.Bytes).String())
		}
	}
	row()
	table.transports(s)
	if len(s.Peers) > 0 {
		row()
		row("PEER", "NAME", "TRANSPORT", "DETAIL")
	}
	for _, p := range s.Peers {
		row(p.Address, p.Name, p.Transport, p.Detail)
	}
	return table.Flush()
}

func (t table) transports(s host.Status) {
	t.row("TRANSPORT", "STATE", "PID", "RESTARTS", "VERSION", "DETAIL")
	for _, p := range s.Transports {
		pid := ""
		if p.PID != 0 {
			pid = strconv.Itoa(p.PID)
		}
		t.row(p.Name, p.State, pid, strconv.Itoa(p.Restarts), p.Version, p.Detail)
	}
}

func stateOf(s host.Status) string {
	if s.Draining {
		return "draining"
	}
	return "serving"
}

func describeLive(l host.Live) string {
	return fmt.Sprintf("%d offers, %d holds, %d pulls", l.Offers, l.Holds, l.Pulls)
}
