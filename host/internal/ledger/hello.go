package ledger

import (
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	checksumFeature  = "checksum"
	multiRankFeature = "multi_rank"
	groupsFeature    = "groups" // and pipeline stages
	openFeature      = "open_offers"
)

// Features lists what this host can do that a peer or an engine may want to test for.
func Features() []string {
	return []string{checksumFeature, "early_tickets", multiRankFeature, groupsFeature, "attach", openFeature}
}

func newHello(cfg Config) *peerpb.Hello {
	h := &peerpb.Hello{Name: cfg.Name, Incarnation: cfg.Incarnation, Cache: cacheProto(cfg.Cache), Features: Features()}
	if cfg.Checksum {
		h.Needs = append(h.Needs, checksumFeature)
	}
	if cfg.Cache.Rank.Size > 1 {
		h.Needs = append(h.Needs, multiRankFeature)
	}
	if !cfg.Cache.Plain() {
		h.Needs = append(h.Needs, groupsFeature)
	}
	return h
}

// negotiate returns a peer's cache, or why no request can pass between that peer and us. Both ends
// of a link come to the same answer. The error completes a sentence about the peer.
func (l *Ledger) negotiate(theirs *peerpb.Hello) (*layout.Geometry, error) {
	for _, feature := range l.hello.Needs {
		if !slices.Contains(theirs.GetFeatures(), feature) {
			return nil, fmt.Errorf("lacks the feature %q, which this host's config needs: upgrade its kvhaul", feature)
		}
	}
	for _, feature := range theirs.GetNeeds() {
		if !slices.Contains(l.hello.Features, feature) {
			return nil, fmt.Errorf("needs the feature %q, which this host lacks: upgrade kvhaul here", feature)
		}
	}
	g, problems := layout.New(cacheSpec(theirs.GetCache()))
	if problems != nil {
		return nil, fmt.Errorf("has a cache that this host cannot read: its %s %s", problems[0].Key, problems[0].Message)
	}
	if err := l.cfg.Cache.Compatible(g); err != nil {
		return nil, fmt.Errorf("has another cache: %w", err)
	}
	return g, nil
}

// A producerInfo describes one incarnation of a peer, from its Welcome.
type producerInfo struct {
	name, incarnation string
	cache             *layout.Geometry
	overlaps          []layout.Overlap // what we read from it
	lease, stall      time.Duration
	checksum          bool // it wants one
}

// parseWelcome returns an error if we cannot pull from the Welcome's sender.
func (l *Ledger) parseWelcome(w *peerpb.Welcome) (*producerInfo, error) {
	hello := w.GetHello()
	g, err := l.negotiate(hello)
	if err != nil {
		return nil, err
	}
	return &producerInfo{
		name: safelog.Text(hello.GetName()), incarnation: hello.GetIncarnation(),
		cache: g, overlaps: layout.Overlaps(g, l.cfg.Cache),
		lease: time.Duration(w.LeaseNs), stall: time.Duration(w.StallNs),
		checksum: w.Checksum,
	}, nil
}

func (l *Ledger) welcome() *peerpb.Welcome {
	return &peerpb.Welcome{
		Hello: l.hello, Transports: l.announced,
		LeaseNs: int64(l.cfg.Lease), StallNs: int64(l.cfg.Stall), Checksum: l.cfg.Checksum,
	}
}
