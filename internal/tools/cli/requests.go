package cli

import (
	"cmp"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

func requestsCommand() *cobra.Command {
	return showing(&cobra.Command{
		Use:   "requests",
		Short: "List a running sidecar's live requests, oldest first",
		Args:  cobra.NoArgs,
	}, func(s *running) (api.Requests, error) {
		ctx, cancel := s.quickly()
		defer cancel()
		live, err := s.Requests(ctx)
		slices.SortStableFunc(live, func(a, b api.Request) int { return cmp.Compare(b.AgeMS, a.AgeMS) })
		return api.Requests{Requests: live}, err
	}, printRequests)
}

func printRequests(out io.Writer, live api.Requests) error {
	table := newTable(out)
	table.row("ID", "OP", "AGE", "PHASE", "PEER", "TRANSPORT", "BYTES")
	for _, r := range live.Requests {
		bytes := arena.Size(r.Bytes).String()
		if r.TotalBytes > 0 {
			bytes += " of " + arena.Size(r.TotalBytes).String()
		}
		table.row(r.ID, r.Op, (time.Duration(r.AgeMS) * time.Millisecond).String(), r.Phase, strings.Join(r.Peers, ","), r.Transport, bytes)
	}
	return table.Flush()
}
