package nixl

import (
	"regexp"
	"slices"
	"strings"
)

// A route is one way in which UCX has chosen to carry reads.
type route struct {
	transport, device string // such as rc_mlx5 and mlx5_0:1
	protocol          string // such as zero-copy, copy-out or software emulation
}

func (r route) String() string { return r.transport + "/" + r.device + " (" + r.protocol + ")" }

// isRDMA reports whether the device does the reading. An emulated read is a
// pair of messages that the source's processor answers, even on an RDMA device.
func (r route) isRDMA() bool {
	return isFabric(r.transport) && !strings.Contains(r.protocol, "emulation")
}

// routeParser picks the routes of reads out of the protocol tables in UCX's
// log. A table has two lines of title, then a row for each range of sizes:
//
//	| ucp_context_0 inter-node cfg#1                                        |
//	| remote memory read by ucp_get*(multi) into host memory from host      |
//	+---------+-----------+-------------------------------------------------+
//	| 65..inf | zero-copy | 50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/m... |
type routeParser struct {
	inReadTable bool
}

var (
	tableLine = regexp.MustCompile(`(?:^|\s)([|+].*[|+])\s*$`)
	sizeRange = regexp.MustCompile(`^\d\w*(\.\.\w+)?$`)
	lane      = regexp.MustCompile(`([a-z]\w*)/([^\s/,]+)`)
)

// parse takes the log's next line. It returns the routes that the line names,
// and whether it is part of a table.
func (p *routeParser) parse(line string) (routes []route, inTable bool) {
	match := tableLine.FindStringSubmatch(line)
	if match == nil {
		return nil, false
	}
	if match[1][0] == '+' {
		return nil, true
	}
	cells := strings.Split(strings.Trim(match[1], "|"), "|")
	for i := range cells {
		cells[i] = strings.TrimSpace(cells[i])
	}
	switch {
	case len(cells) == 1:
		p.inReadTable = strings.Contains(cells[0], "ucp_get")
	case p.inReadTable && len(cells) == 3 && sizeRange.MatchString(cells[0]) && cells[0] != "0":
		for _, l := range lane.FindAllStringSubmatch(cells[2], -1) {
			routes = append(routes, route{transport: l[1], device: l[2], protocol: strings.TrimPrefix(cells[1], "(?) ")})
		}
	}
	return routes, true
}

// describeRoutes lists routes, with the protocols of one device together.
func describeRoutes(routes []route) string {
	var merged []route
	for _, r := range routes {
		i := slices.IndexFunc(merged, func(m route) bool { return m.transport == r.transport && m.device == r.device })
		if i < 0 {
			merged = append(merged, r)
		} else {
			merged[i].protocol += ", " + r.protocol
		}
	}
	names := make([]string, len(merged))
	for i, r := range merged {
		names[i] = r.String()
	}
	return strings.Join(names, " and ")
}
