package main

import (
	"fmt"
	"regexp"
	"strings"
)

// withTables returns page with new tables between each <!-- NAME --> and the next <!-- end -->.
func withTables(page string, rs runs) string {
	for name, table := range map[string]string{"rivals": rivalTable(rs), "bars": barTable(rs)} {
		section := regexp.MustCompile(`(?s)<!-- ` + name + ` -->.*?<!-- end -->`)
		page = section.ReplaceAllLiteralString(page, "<!-- "+name+" -->\n"+table+"<!-- end -->")
	}
	return page
}

// rivalTable compares the large cases with NIXL and Mooncake on the same medium, in Markdown.
func rivalTable(rs runs) string {
	var b strings.Builder
	b.WriteString("| GB/s | shm or tcp | Limit | NIXL alone | The nixl plugin | Mooncake alone | Ratio to the fastest of those |\n")
	b.WriteString("|---|--:|--:|--:|--:|--:|--:|\n")
	for _, medium := range [][2]string{{"shm", nixlMemory}, {"tcp", nixlTCP}} {
		for _, name := range []string{large, small} {
			r, row := rs.result(name, medium[0]), name+medium[1]
			fmt.Fprintf(&b, "| %s | %.1f | %.1f |", row, r.GBps, r.LimitGBps)
			fastest := 0.0
			for _, rival := range []string{nixlAlone, "nixl", mooncakeAlone} {
				if gbps := rs.result(row, rival).GBps; gbps > 0 {
					fmt.Fprintf(&b, " %.1f |", gbps)
					fastest = max(fastest, gbps)
				} else {
					b.WriteString(" not run |")
				}
			}
			if fastest > 0 {
				fmt.Fprintf(&b, " %.1f", r.GBps/fastest)
			}
			b.WriteString(" |\n")
		}
	}
	return b.String()
}

// bestNIXL is the faster of NIXL alone and NIXL behind kvhaul. They are measured a minute apart, and
// a slow moment of the machine's must not count in our favour.
func (rs runs) bestNIXL(name string) float64 {
	return max(rs.result(name, nixlAlone).GBps, rs.result(name, "nixl").GBps)
}

// barTable compares each figure with its target, in Markdown.
func barTable(rs runs) string {
	var b strings.Builder
	b.WriteString("| Case | Target | shm | tcp |\n|---|---|---|---|\n")
	for _, bar := range bars {
		fmt.Fprintf(&b, "| %s | %s |", bar.name, bar.promise)
		for _, transport := range []string{"shm", "tcp"} {
			cell := "not run"
			if r, base := rs.result(bar.name, transport), rs.result(bar.base, transport); r.Verified && base.Verified {
				var met bool
				if cell, met = bar.check(r, base); !met {
					cell += ", **missed**"
				}
			}
			fmt.Fprintf(&b, " %s |", cell)
		}
		b.WriteString("\n")
	}
	if r, rival := rs.result(encrypted, "tcp"), rs.bestNIXL(large+nixlTCP); r.Verified && rival > 0 {
		cell, met := atLeast(100*r.GBps/rival, 100)
		if !met {
			cell += ", **missed**"
		}
		fmt.Fprintf(&b, "| %s | the speed of NIXL's tuned TCP, which is in the clear | not run | %s |\n", encrypted, cell)
	}
	return b.String()
}

// figureTable lists every result of `kvhaul bench`, in Markdown.
func figureTable(rs runs) string {
	var b strings.Builder
	b.WriteString("| Case | Transport | GB/s | Limit | p50 ms | p99 ms | CPU s/GB |\n|---|---|--:|--:|--:|--:|--:|\n")
	for _, run := range rs {
		name := run.Case
		for _, r := range run.Results {
			if r.Transport == nixlAlone || r.Transport == mooncakeAlone {
				continue
			}
			fmt.Fprintf(&b, "| %s | %s | %.1f | %.1f | %.2f | %.2f | %.2f |\n", name, r.Transport, r.GBps, r.LimitGBps, r.P50, r.P99, r.CPUPerGB)
			name = ""
		}
	}
	return b.String()
}
