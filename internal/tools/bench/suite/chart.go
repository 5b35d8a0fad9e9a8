package main

import (
	"fmt"
	"html"
	"strings"
)

const (
	panelWidth = 400
	barLeft    = 100
	barWidth   = 245
	rowHeight  = 22

	limitColour, ourColour, nixlColour, mooncakeColour = "#c3c9d1", "#1f6feb", "#d9822b", "#8250df"
)

type chartRow struct {
	label, colour string
	gbps          float64
}

// chart draws the two large cases in SVG: each transport between its limit and the other libraries on the same medium.
func chart(rs runs) string {
	var b strings.Builder
	const height = 290 + 2*rowHeight
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13" role="img">`+"\n", 2*panelWidth, height)
	b.WriteString("<title>Speed of a 512 MiB pull</title>\n" + `<rect width="100%" height="100%" fill="white"/>` + "\n")
	panel(&b, rs, 0, "Shared memory", "shm", nixlMemory)
	panel(&b, rs, panelWidth, "TCP over loopback", "tcp", nixlTCP)
	m := rs[0].Machine
	fmt.Fprintf(&b, `<text x="16" y="%d" fill="#57606a">GB/s between two processes on %d cores of %s. Each panel has its own scale.</text>`+"\n</svg>\n",
		height-12, m.Cores, html.EscapeString(m.CPU))
	return b.String()
}

func panel(b *strings.Builder, rs runs, x int, title, transport, nixl string) {
	names := []string{large, small}
	rows, most := map[string][]chartRow{}, 0.0
	for _, name := range names {
		r := rs.result(name, transport)
		rows[name] = []chartRow{
			{"limit", limitColour, r.LimitGBps},
			{"kvhaul " + transport, ourColour, r.GBps},
			{"NIXL at best", nixlColour, rs.bestNIXL(name + nixl)},
			{"Mooncake", mooncakeColour, rs.result(name+nixl, mooncakeAlone).GBps},
		}
		for _, row := range rows[name] {
			most = max(most, row.gbps)
		}
	}

	y := 28
	fmt.Fprintf(b, `<text x="%d" y="%d" font-size="16" font-weight="bold">%s</text>`+"\n", x+16, y, title)
	for _, name := range names {
		y += 32
		fmt.Fprintf(b, `<text x="%d" y="%d">%s</text>`+"\n", x+16, y, name)
		for _, row := range rows[name] {
			y += rowHeight
			width, figure := 0, "not run"
			if row.gbps > 0 {
				width, figure = int(barWidth*row.gbps/most), fmt.Sprintf("%.1f", row.gbps)
			}
			fmt.Fprintf(b, `<text x="%d" y="%d" text-anchor="end">%s</text>`, x+barLeft-8, y, row.label)
			fmt.Fprintf(b, `<rect x="%d" y="%d" width="%d" height="16" fill="%s"/>`, x+barLeft, y-13, width, row.colour)
			fmt.Fprintf(b, `<text x="%d" y="%d">%s</text>`+"\n", x+barLeft+width+6, y, figure)
		}
	}
}
