package ledger

import (
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// protocol numbers the side channel's messages and their meaning. Raise it with any change that a
// peer could not ignore.
const protocol = 2

func newHello(cfg Config) *peerpb.Hello {
	return &peerpb.Hello{
		Name: cfg.Name, Incarnation: cfg.Incarnation, Cache: cacheProto(cfg.Cache),
		Protocol: protocol, ProtocolName: fmt.Sprintf("protocol %d, in place of protocol 1", protocol),
	}
}

// negotiate returns a peer's cache, or why no request can pass between that peer and us. Both ends
// of a link come to the same answer. The error completes a sentence about the peer.
func (l *Ledger) negotiate(theirs *peerpb.Hello) (*layout.Geometry, error) {
	if spoken := max(theirs.GetProtocol(), 1); spoken != protocol {
		return nil, fmt.Errorf("speaks protocol %d, and this host protocol %d: run the same release of kvhaul on both", spoken, protocol)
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
