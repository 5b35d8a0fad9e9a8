package bench

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
)

// Print writes the report for people.
func (r Report) Print(w io.Writer) error {
	var b strings.Builder
	fmt.Fprintf(&b, "%s\non %d cores of %s\n\n", r.Workload, r.Machine.Cores, strings.TrimSpace(r.Machine.CPU+" "+r.Machine.Platform))
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "transport\trequests\tmoved\tGB/s\tlimit\tof limit\tp50 ms\tp99 ms\tCPU s/GB\tplugin MiB\tverified\t")
	for _, x := range r.Results {
		if !x.Verified {
			fmt.Fprintf(table, "%s\t\t\t\t\t\t\t\t\t\tNO\t\n", x.Transport)
			continue
		}
		fmt.Fprintf(table, "%s\t%d\t%s\t%.2f\t%.2f\t%.0f%%\t%.3f\t%.3f\t%.3f\t%.0f\tyes\t\n", x.Transport, x.Requests, arena.Size(x.Bytes),
			x.GBps, x.LimitGBps, 100*x.GBps/x.LimitGBps, x.P50, x.P99, x.CPUPerGB, x.PluginMiB)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for _, x := range r.Results {
		if x.Verified {
			x.printNotes(&b)
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func (x Result) printNotes(b *strings.Builder) {
	fmt.Fprintf(b, "\n%s: %s\n", x.Transport, x.Detail)
	fmt.Fprintf(b, "  limit: %s, in pieces of %s; an empty gRPC call takes %.3f ms\n", x.Limit, arena.Size(x.LimitPiece), x.RoundTrip)
	if x.SmallPulls > 0 {
		fmt.Fprintf(b, "  %d one-block pulls meanwhile: p50 %.3f ms, p99 %.3f ms\n", x.SmallPulls, x.SmallP50, x.SmallP99)
	}
	if x.RestartP50 > 0 {
		fmt.Fprintf(b, "  first pull after a restart of the plugins: %.3f ms, and then %.3f ms\n", x.RestartP50, x.WarmP50)
	}
	if !x.HugePages {
		fmt.Fprintln(b, "  the arenas were not on huge pages: see `kvhaul doctor`")
	}
}

func (w Workload) String() string {
	words := []string{w.Model}
	if w.TP > 1 {
		words = append(words, fmt.Sprintf("one rank of %d", w.TP))
	}
	if w.Trace != "" {
		words = append(words, "the trace "+w.Trace)
	} else {
		words = append(words, fmt.Sprintf("%d tokens a request", w.Tokens))
	}
	words = append(words, fmt.Sprintf("%d at a time", w.Concurrency))
	if w.Peers > 1 {
		words = append(words, fmt.Sprintf("from %d peers", w.Peers))
	}
	if w.Checksum {
		words = append(words, "with checksums")
	}
	if p, c := w.Producer.String(), w.Consumer.String(); p != c {
		return fmt.Sprintf("%s\nfrom %s\nto %s", strings.Join(words, ", "), p, c)
	}
	return strings.Join(words, ", ")
}

func (s Side) String() string {
	return fmt.Sprintf("TP %d, blocks of %d, order %s", s.TP, s.BlockSize, strings.Join(s.Order, ","))
}
