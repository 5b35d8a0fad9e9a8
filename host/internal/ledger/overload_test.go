package ledger

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// jobs makes one for each row of pull, size, time left and rate. A job's claim is its row.
func jobs(rows ...[4]float64) (all []*job) {
	for i, r := range rows {
		all = append(all, &job{pull: uint64(r[0]), claim: uint64(i), size: r[1], left: r[1], slack: r[2], rate: r[3], giveWay: func() {}})
	}
	return all
}

func rowsOf(jobs []*job) (rows []int) {
	for _, j := range jobs {
		rows = append(rows, int(j.claim))
	}
	return rows
}

func TestALateReadLeavesItsLaneOnlyForOneThatGains(t *testing.T) {
	for name, c := range map[string]struct {
		jobs []*job
		want []int
	}{
		"the next would be late too":   {jobs([4]float64{1, 100, 8}, [4]float64{2, 100, 15}), []int{0}},
		"alone":                        {jobs([4]float64{1, 100, 8}), nil},
		"the next is in time anyway":   {jobs([4]float64{1, 100, 8}, [4]float64{2, 100, 19}), nil},
		"the next is late anyway":      {jobs([4]float64{1, 100, 8}, [4]float64{2, 100, 9}), nil},
		"it is not in the way yet":     {jobs([4]float64{1, 100, 12}, [4]float64{2, 100, 18}, [4]float64{3, 100, 25}), nil},
		"a small one does not wait":    {jobs([4]float64{1, 100, 12}, [4]float64{2, 4, 2}, [4]float64{3, 100, 30}), nil},
		"small ones have half the way": {jobs([4]float64{1, 1000, 500}, [4]float64{2, 100, 15}, [4]float64{3, 100, 30}), []int{1}},
	} {
		excess, _ := inTheWay(lanesOf(c.jobs), 10)
		assert.Equal(t, c.want, rowsOf(excess), name)
	}
}

func TestALateReadIsCrowdedOutOnlyForOneThatGains(t *testing.T) {
	for name, c := range map[string]struct {
		jobs []*job
		want []int
	}{
		"time for two of three":    {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 100, 8, 10}, [4]float64{3, 100, 8, 10}), []int{2}},
		"time for none":            {jobs([4]float64{1, 100, 4, 10}, [4]float64{2, 100, 4, 10}), nil},
		"two ranks of one pull":    {jobs([4]float64{1, 100, 8, 10}, [4]float64{1, 100, 8, 10}), nil},
		"the younger is in time":   {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 100, 12, 10}), nil},
		"the other ends soon":      {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 20, 1, 10}), nil},
		"a frozen peer takes none": {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 100, 8, 0}), nil},
	} {
		assert.Equal(t, c.want, rowsOf(crowdedOut(c.jobs)), name)
	}
}

func TestAHelloThatTimesOutBehindPayloadIsTriedAgain(t *testing.T) {
	for took, failed := range map[time.Duration]bool{0: true, testStall * 4 / 5: false} {
		w := newLoopback(t, 2)
		w.start(t)
		p := w.peers[address]
		w.LinkDown(p.link, PeerLost, "closed")
		w.queue = nil // nothing gets through on the new link
		for landed := uint64(1); w.now < took; landed++ {
			w.Advance(w.now + maxPingInterval)
			w.queue = nil
			w.PluginReport(0, 1, &pluginpb.Report{Kind: &pluginpb.Report_Pong{Pong: &pluginpb.Pong{
				Seq: w.plugins[0].pinged, Moved: []uint64{p.routes[0].conn.id}, Landed: []*pluginpb.Landed{{Id: w.reads[0], Bytes: landed}},
			}}})
		}
		w.LinkDown(p.link, PeerLost, "closed")
		assert.Equal(t, failed, len(p.sources) == 0, "after %s", took)
	}
}
