package sim

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
)

// A scene is a run in which a test chooses the nodes, the pulls and the faults. The seed decides only the timing.

const (
	blockTokens = 64
	blockBytes  = blockTokens * 2 * 6 * vector
)

func newScene(seed uint64, attempts, window int, backends ...backend) *run {
	return &run{
		Rand: rand.New(rand.NewPCG(seed, 1)), outcomes: map[string]int{}, plain: true, orderly: true,
		attempts: attempts, window: window, backends: backends,
	}
}

func (r *run) addNodes(nodes, blocks int) {
	for i := range nodes {
		group := layout.GroupSpec{
			Name: layout.DefaultGroup, DType: "float32", HeadSize: 1, Layers: 1, LayerRange: []int{0, 1}, KVHeads: 6, Vectors: 2,
			Blocks: blocks, BlockSize: blockTokens, Order: layout.Axes,
		}
		r.nodes = append(r.nodes, r.newNode(fmt.Sprint("n", i), layout.Spec{Model: "m", TPSize: 1, PPSize: 1, Groups: []layout.GroupSpec{group}}))
	}
}

// pullBlock schedules the offer and the pull of one block.
func (r *run) pullBlock(from, to *node, after, timeout time.Duration) *transfer {
	r.transfers++
	t := &transfer{
		number: r.transfers, from: []*node{from}, to: []*node{to}, began: r.now + after, timeout: timeout,
		offered: map[string]layout.Span{layout.DefaultGroup: {End: blockTokens}},
		tickets: []consumer.Ticket{{Address: from.address, Key: fmt.Sprint("k", r.transfers)}},
	}
	r.mustRunAfter(after, func() {
		from.host.offer(t, t.tickets[0].Key)
		to.host.consume(t, t.offered)
	})
	return t
}
