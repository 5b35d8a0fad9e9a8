package conformance

import (
	"bytes"
	"fmt"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// A conn is a reader's connection to a source. The embedded reply is the dial's.
type conn struct {
	*reply
	rig            *rig
	id             uint64
	reader, source *node
}

// dial connects n to source.
func (n *node) dial(source *node) *conn {
	c := n.startDial(source, source.plugin.Address)
	c.mustConnect()
	return c
}

// startDial dials address, as if it were source's.
func (n *node) startDial(source *node, address []byte) *conn {
	return n.startDialOfSize(source, address, source.all().size())
}

// startDialOfSize also says how much memory the source has.
func (n *node) startDialOfSize(source *node, address []byte, size int) *conn {
	c := &conn{rig: n.rig, id: n.rig.newID(), reader: n, source: source}
	regions := []*pluginpb.Region{{Kind: pluginpb.Region_KIND_HOST, Size: uint64(size)}}
	if source.plugin.ProbeBytes > 0 {
		regions = append(regions, &pluginpb.Region{Kind: pluginpb.Region_KIND_HOST, Size: uint64(source.plugin.ProbeBytes)})
	}
	c.reply = n.send(requestKey{"dial", c.id}, &pluginpb.Command{Kind: &pluginpb.Command_Dial{Dial: &pluginpb.Dial{
		Conn: c.id, Address: address, Regions: regions,
	}}})
	return c
}

func (c *conn) String() string {
	return fmt.Sprintf("%s's dial to %s", c.reader.owner, c.source.owner)
}

// mustConnect waits for the dial, which has to succeed.
func (c *conn) mustConnect() {
	c.rig.await(c.done, "the answer to "+c.String())
	if c.err != nil {
		c.rig.failf("%s failed: %s", c, safelog.Text(c.err.Message))
	}
}

func (c *conn) hangUp() {
	c.reader.plugin.Send(&pluginpb.Command{Kind: &pluginpb.Command_Hangup{Hangup: &pluginpb.Hangup{Conn: c.id}}})
}

// copy reads p, which has to succeed.
func (c *conn) copy(p plan.Plan) { c.start(p).mustSucceed() }

// fill starts a read of blocks from anywhere in the source into dst.
func (c *conn) fill(dst span) *read { return c.start(c.rig.blocks(c.source.offered[0], dst)) }

// mustRead checks the connection with a small read. No other read may be writing to the reader.
func (c *conn) mustRead() { c.fill(span{0, 256 * kib}).mustSucceed() }

// mayRead is mustRead on a connection that may be broken: the read may fail, but may not bring
// wrong bytes. It reports whether the reader had to be fenced.
func (c *conn) mayRead() (fenced bool) { return c.rig.endOrphanedReads(c.fill(span{0, 256 * kib})) }

// A read is a plan that has been handed to a plugin.
type read struct {
	*reply
	conn *conn
	id   uint64
	plan plan.Plan
}

func (c *conn) start(p plan.Plan) *read {
	d := &read{conn: c, id: c.rig.newID(), plan: p}
	d.reply = c.reader.send(requestKey{"read", d.id}, &pluginpb.Command{Kind: &pluginpb.Command_Read{
		Read: &pluginpb.Read{Id: d.id, Conn: c.id, Plan: p.Proto()},
	}})
	return d
}

func (d *read) String() string {
	return fmt.Sprintf("%s's %d-byte read from %s", d.conn.reader.owner, d.plan.Bytes, d.conn.source.owner)
}

func (d *read) cancel() {
	d.conn.reader.plugin.Send(&pluginpb.Command{Kind: &pluginpb.Command_Cancel{Cancel: &pluginpb.Cancel{Id: d.id}}})
}

// wait goes on past the timeout for as long as bytes land in the reader, since hundreds of reads may share a busy machine.
func (d *read) wait() {
	r, reader, what := d.conn.rig, d.conn.reader, "the reply to "+d.String()
	for !r.within(r.Timeout, d.done, what) {
		if reader.frozen || len(reader.ping().GetMoved()) == 0 && !closed(d.done) {
			r.failf("waited %s in vain for %s", r.Timeout, what)
		}
	}
}

// ok reports whether the plugin has said that every byte landed.
func (d *read) ok() bool { return closed(d.done) && d.err == nil }

// stopped reports whether the plugin has promised to write no more for this read.
func (d *read) stopped() bool { return closed(d.done) && !d.err.GetNotStopped() }

// mustSucceed waits for a read that has to bring the right bytes, and takes its blocks back.
func (d *read) mustSucceed() {
	d.wait()
	if d.err != nil {
		d.conn.rig.failf("%s failed: %s", d, safelog.Text(d.err.Message))
	}
	d.reclaim()
}

func mustSucceed(reads []*read) {
	for _, d := range reads {
		d.mustSucceed()
	}
}

// reclaim does what an engine does with the blocks of a read that is over: it relies on them if
// the read was ok, and then puts something else there.
func (d *read) reclaim() {
	want, ok := d.conn.source.pattern, d.ok()
	for s := range segments(d.plan) {
		got := d.conn.reader.bytes(s.destination())
		if ok {
			if i := want.differs(got, s.Src); i >= 0 {
				d.wrongByte(s, i, got[i])
			}
		}
		blank.fill(got, 0)
	}
}

func (d *read) wrongByte(s segment, i int, got byte) {
	problem := "had not been written"
	if got != blankByte {
		problem = fmt.Sprintf("was %#02x and not %#02x", got, d.conn.source.pattern[(s.Src+i)%period])
	}
	d.conn.rig.failf("%s was reported ok, but byte %d of its segment %+v %s", d, i, s, problem)
}

// hasBegun reports whether the first byte of any of the read's segments has landed.
func (d *read) hasBegun() bool {
	for s := range segments(d.plan) {
		if d.conn.reader.arena.Data[s.Dst] != blankByte {
			return true
		}
	}
	return false
}

// awaitFirstByte returns when the read's first byte has landed, or the read is over.
func (d *read) awaitFirstByte() {
	r, first := d.conn.rig, &d.conn.reader.arena.Data[d.plan.Runs[0].Dst]
	what, deadline := "the first byte of "+d.String(), time.Now().Add(r.Timeout)
	for *first == blankByte && !r.within(50*time.Microsecond, d.done, what) {
		if time.Now().After(deadline) {
			r.failf("waited %s in vain for %s", r.Timeout, what)
		}
	}
}

// expectHonestProgress fails if the plugin says that more of d has landed than has.
func (d *read) expectHonestProgress() {
	for _, said := range d.conn.reader.ping().GetLanded() {
		if said.Id != d.id {
			continue
		}
		landed := d.plan.Bytes
		for s := range segments(d.plan) {
			landed -= bytes.Count(d.conn.reader.bytes(s.destination()), []byte{blankByte})
		}
		if said.Bytes > uint64(landed) {
			d.conn.rig.failf("%s was reported to have come to %d bytes when %d had landed", d, said.Bytes, landed)
		}
	}
}
