package conformance

import (
	"bytes"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

var errorChecks = []Check{
	{Name: "error-peer-gone", run: checkErrorPeerGone, Waivable: true, slow: true,
		Rule: "A read that needs a peer that has died ends by itself, with ErrPeerGone."},
	{Name: "error-cancelled", run: checkErrorCancelled, Waivable: true,
		Rule: "A read that is stopped ends with its context's error, and a dial that is stopped not with ErrUnreachable."},
	{Name: "error-unreachable", run: checkErrorUnreachable, Waivable: true,
		Rule: "A dial that fails because the address is of some other kind fails with ErrUnreachable."},
}

func checkErrorPeerGone(r *rig) {
	// A death shows in one way to a read under way, in another to the next, and in a third to the one after.
	for _, size := range []int{0, 256 * kib, 32 * mib} {
		c := r.longPair()
		var reads []*read
		switch size {
		case 0:
		case 256 * kib:
			c.source.freeze()
			reads = append(reads, c.fill(span{0, size}))
			c.reader.settleDown()
		default:
			reads = c.freezeSourceMidRead(span{0, size})
		}
		c.source.killAndReserve()
		for range 3 {
			for _, d := range reads {
				if !r.answered(r.Grace, d) {
					r.failf("%s had not ended %s after the source died", d, r.Grace)
				}
				if d.err != nil && d.err.Kind != pluginpb.Error_KIND_PEER_GONE {
					r.failf("%s, which had died, failed with %q, which is not ErrPeerGone", d, safelog.Text(d.err.Message))
				}
			}
			if len(reads) > 0 && r.reclaimAll(reads...) {
				break
			}
			reads = []*read{c.fill(span{0, 256 * kib})}
		}
		c.reader.kill()
		for _, d := range reads {
			d.reclaim()
		}
	}
}

func checkErrorCancelled(r *rig) {
	c := r.pair(mib)
	dial := c.reader.dial(c.source)
	d := c.hangUpMidRead()
	if r.reclaimAll(d) {
		return
	}
	if d.err != nil && d.err.Kind != pluginpb.Error_KIND_CANCELLED {
		r.failf("%s was stopped by a hangup and failed with %q, which is not its context's error alone", d, safelog.Text(d.err.Message))
	}
	dial.hangUp()
	dial = c.reader.startDial(c.source, c.source.plugin.Address)
	c.reader.settleDown()
	dial.cancelDial()
	r.expectNotUnreachable(dial, "which was stopped by a hangup")
}

func checkErrorUnreachable(r *rig) {
	nodes := r.start(r.sink("the reader", mib), r.source("the source", mib))
	for _, address := range [][]byte{{0xff}, bytes.Repeat([]byte{0xff}, len(nodes[1].plugin.Address))} {
		c := nodes[0].startDial(nodes[1], address)
		if r.within(noticeTime, c.done, c.String()) && c.err != nil && c.err.Kind != pluginpb.Error_KIND_UNREACHABLE {
			r.failf("a dial to %d times 0xff failed with %q, which is not ErrUnreachable", len(address), safelog.Text(c.err.Message))
		}
		c.hangUp()
	}
}

// expectNotUnreachable is for a dial that has ended for a cause that may pass.
func (r *rig) expectNotUnreachable(c *conn, cause string) {
	if c.err.GetKind() == pluginpb.Error_KIND_UNREACHABLE {
		r.failf("%s, %s, failed with ErrUnreachable, so its host would not try again: %s", c, cause, safelog.Text(c.err.Message))
	}
}
