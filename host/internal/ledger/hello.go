package ledger

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const checksumFeature = "checksum"

// Features lists what this host can do that a peer or an engine may want to test for.
func Features() []string { return []string{checksumFeature, "early_tickets", "multi_rank"} }

// A producerInfo describes one incarnation of a peer, from its Welcome.
type producerInfo struct {
	name, incarnation string
	cache             *layout.Geometry
	lease, stall      time.Duration
	checksum          bool // either side wants one
}

// parseWelcome returns an error if we cannot pull from the Welcome's sender.
func (l *Ledger) parseWelcome(w *peerpb.Welcome) (*producerInfo, error) {
	hello := w.GetHello()
	spec := cacheSpec(hello.GetCache())
	if err := l.cfg.Cache.Compatible(spec); err != nil {
		return nil, fmt.Errorf("has another cache: %w", err)
	}
	g, problems := layout.New(spec)
	if problems != nil {
		return nil, fmt.Errorf("has a cache that this host cannot read: its %s %s", problems[0].Key, problems[0].Message)
	}
	if l.cfg.Checksum && !slices.Contains(hello.GetFeatures(), checksumFeature) {
		return nil, errors.New("cannot compute checksums")
	}
	return &producerInfo{
		name: safelog.Text(hello.GetName()), incarnation: hello.GetIncarnation(), cache: g,
		lease: time.Duration(w.LeaseNs), stall: time.Duration(w.StallNs),
		checksum: l.cfg.Checksum || w.Checksum,
	}, nil
}

func (l *Ledger) welcome() *peerpb.Welcome {
	return &peerpb.Welcome{
		Hello: l.hello, Transports: l.announced,
		LeaseNs: int64(l.cfg.Lease), StallNs: int64(l.cfg.Stall), Checksum: l.cfg.Checksum,
	}
}

func cacheProto(s layout.Spec) *peerpb.Cache {
	return &peerpb.Cache{
		Model: s.Model, Dtype: s.DType, Format: s.Format, Mla: s.MLA, Order: s.Order,
		Layers: int64(s.Layers), KvHeads: int64(s.KVHeads), HeadSize: int64(s.HeadSize),
		Blocks: int64(s.Blocks), BlockSize: int64(s.BlockSize), TpSize: int64(s.TPSize), TpRank: int64(s.TPRank),
	}
}

func cacheSpec(c *peerpb.Cache) layout.Spec {
	return layout.Spec{
		Model: c.GetModel(), DType: c.GetDtype(), Format: c.GetFormat(), MLA: c.GetMla(), Order: c.GetOrder(),
		Layers: int(c.GetLayers()), KVHeads: int(c.GetKvHeads()), HeadSize: int(c.GetHeadSize()),
		Blocks: int(c.GetBlocks()), BlockSize: int(c.GetBlockSize()), TPSize: int(c.GetTpSize()), TPRank: int(c.GetTpRank()),
	}
}
