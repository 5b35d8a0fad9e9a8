package ledger

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// visit has a consumer say hello on a new link, and then send its requests.
func (w *loopback) visit(link uint64, hello *peerpb.Hello, requests ...*peerpb.Request) {
	w.Producer.Connected(link)
	w.Producer.Request(link, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: hello}})
	for _, r := range requests {
		w.Producer.Request(link, r)
	}
}

func TestAComplaintThatComesAgainOnANewLinkCountsOnce(t *testing.T) {
	w := newLoopback(t, 2)
	complaint := func(id uint64) *peerpb.Request {
		return &peerpb.Request{Kind: &peerpb.Request_Check{Check: &peerpb.Check{Id: id, Transport: "t", Epoch: w.plugins[0].epoch, Complaint: true}}}
	}
	for link := range uint64(plugins.MaxComplaints) {
		w.visit(1<<32+link, w.Config.Hello(), complaint(1), complaint(2))
	}
	assert.Empty(t, w.fences)
	w.visit(1<<33, w.Config.Hello(), complaint(3))
	assert.Len(t, w.fences, 1)
}
