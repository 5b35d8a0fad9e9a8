package ledger

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// visit has a consumer say hello on a new link, and then send its requests.
func (w *loopback) visit(link uint64, hello *peerpb.Hello, requests ...*peerpb.Request) {
	w.ConsumerConnected(link)
	w.ConsumerRequest(link, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: hello}})
	for _, r := range requests {
		w.ConsumerRequest(link, r)
	}
}

func TestAComplaintThatComesAgainOnANewLinkCountsOnce(t *testing.T) {
	w := newLoopback(t, 2)
	complaint := func(id uint64) *peerpb.Request {
		return &peerpb.Request{Kind: &peerpb.Request_Check{Check: &peerpb.Check{Id: id, Transport: "t", Epoch: w.slots[0].epoch, Complaint: true}}}
	}
	for link := range uint64(maxComplaints) {
		w.visit(1<<32+link, newHello(w.cfg), complaint(1), complaint(2))
	}
	assert.Empty(t, w.fences)
	w.visit(1<<33, newHello(w.cfg), complaint(3))
	assert.Len(t, w.fences, 1)
}
