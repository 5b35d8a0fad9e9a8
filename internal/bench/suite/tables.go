package main

import (
	"fmt"
	"strings"
)

// barTable holds each figure against its bar, in Markdown.
func barTable(rs runs) string {
	var b strings.Builder
	b.WriteString("| Case | Bar | shm | tcp |\n|---|---|---|---|\n")
	for _, bar := range bars {
		fmt.Fprintf(&b, "| %s | %s |", bar.name, bar.promise)
		for _, transport := range []string{"shm", "tcp"} {
			cell := "not run"
			if r, base := rs.result(bar.name, transport), rs.result(bar.base, transport); r.Verified && base.Verified {
				var met bool
				if cell, met = bar.judge(r, base); !met {
					cell += ", **missed**"
				}
			}
			fmt.Fprintf(&b, " %s |", cell)
		}
		b.WriteString("\n")
	}
	return b.String()
}

// figureTable lists every result, in Markdown.
func figureTable(rs runs) string {
	var b strings.Builder
	b.WriteString("| Case | Transport | GB/s | Limit | p50 ms | p99 ms | CPU s/GB |\n|---|---|--:|--:|--:|--:|--:|\n")
	for _, run := range rs {
		name := run.Case
		for _, r := range run.Results {
			fmt.Fprintf(&b, "| %s | %s | %.1f | %.1f | %.2f | %.2f | %.2f |\n", name, r.Transport, r.GBps, r.LimitGBps, r.P50, r.P99, r.CPUPerGB)
			name = ""
		}
	}
	return b.String()
}
