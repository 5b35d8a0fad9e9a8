package conformance

import (
	"bytes"
	"io"
	"net"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// The suite does not know a plugin's wire format, so these two have the plugin's own reader speak for the stranger.
var proofChecks = []Check{
	{Name: "wrong-key", run: checkWrongKey,
		Rule: "A plugin that uses the SDK's proof of a key serves no reader whose proof is wrong."},
	{Name: "replay", run: checkReplay,
		Rule: "A plugin that uses the SDK's proof of a key serves no stranger who repeats what a reader has sent."},
}

func (c *conn) skipWithoutProof() {
	if c.reader.inspect(pluginpb.Ping_INSPECT_COUNT).GetUsage().GetProofs() == 0 {
		c.rig.skipf("it does not use package gate, so the suite cannot tell who it would serve")
	}
}

func checkWrongKey(r *rig) {
	c := r.pair(mib)
	c.mustRead()
	c.skipWithoutProof()
	r.impostors = true
	impostor := r.start(r.sink("the impostor", mib))[0]
	for range 2 { // beside a reader that has proven itself, and with none
		impostor.mayExit.Store(true) // it may trust the proof
		dial := impostor.startDial(c.source, c.source.plugin.Address)
		if r.within(noticeTime, dial.done, dial.String()) && dial.err == nil {
			d := dial.start(list(segment{0, 0, 4 * kib}))
			r.answered(noticeTime, d)
			impostor.kill()
			if got := impostor.bytes(span{0, 64}); bytes.Equal(got, c.source.bytes(span{0, 64})) {
				r.failf("a reader whose proof of the key was wrong got the source's bytes")
			}
			blank.fill(impostor.bytes(span{0, 4 * kib}), 0)
		}
		impostor.kill()
		impostor = impostor.restart()
		c.hangUp()
	}
	c.reader.dial(c.source).mustRead()
}

func checkReplay(r *rig) {
	c := r.networkPair(16 * mib)
	c.skipWithoutProof()
	r.network.change(func() { r.network.recordings = map[link]*recording{} })
	fresh := c.reader.dial(c.source)
	readAtOnce(route{fresh, c.reader.all()}) // so that it opens every kind of connection that it has
	var recordings map[link]*recording
	r.network.change(func() { recordings, r.network.recordings = r.network.recordings, nil })
	if len(recordings) == 0 {
		r.skipf("datagrams cannot be played again")
	}

	for range 2 { // while the reader is still connected, and afterwards
		for _, said := range recordings {
			stranger := r.knock(net.TCPAddrFromAddrPort(said.to))
			_, _ = stranger.Write(said.bytes) // it may be sent away at once
			c.source.settleDown()
			r.must(stranger.SetReadDeadline(time.Now().Add(20 * time.Millisecond)))
			got, _ := io.ReadAll(io.LimitReader(stranger, 64*kib))
			// A handshake is short, and the bytes of a read need not be in the clear.
			if stranger.Close(); len(got) >= 16*kib {
				r.failf("a stranger who sent to %s what a reader had sent there got %d bytes or more", said.to, len(got))
			}
		}
		fresh.hangUp()
	}
}
