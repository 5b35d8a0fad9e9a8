package conformance

import (
	"maps"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

var startChecks = []Check{
	{Name: "start", run: checkStart, basic: true,
		Rule: "A plugin starts, gives its name and version, answers a ping and leaves the memory as it was."},
	{Name: "options", run: checkOptions,
		Rule: "An unknown option fails the start, with an error that names it."},
	{Name: "read", run: checkRead, basic: true,
		Rule: "One plugin dials another and reads its bytes."},
	{Name: "progress", run: checkProgress,
		Rule: "A pong lists the connections on which bytes have landed since the last one, and no others."},
	{Name: "honest-progress", run: checkHonestProgress,
		Rule: "No byte is reported as progress before it has landed."},
	{Name: "bad-commands", run: checkBadCommands,
		Rule: "A read that is out of bounds or has no connection fails and writes nothing, and an unknown command is ignored."},
}

func checkStart(r *rig) {
	p := r.start(r.source("the source", mib))[0].plugin
	if p.Name == "" || p.Version == "" {
		r.failf("it gave the name %q and the version %q", p.Name, p.Version)
	}
	r.notef("%s %s", p.Name, p.Version)
	if p.Detail != "" {
		r.notef("%s", p.Detail)
	}
}

func checkOptions(r *rig) {
	const unknown = "no_such_option"
	options := map[string]string{unknown: "1"}
	maps.Copy(options, r.Options)
	_, err := r.tryStart(options, r.source("the source", mib))
	if err == nil {
		r.failf("it started with the option %s, so it would hide an operator's typing mistake", unknown)
	} else if !strings.Contains(err.Error(), unknown) {
		r.failf("the error does not name the option %s: %v", unknown, err)
	}
}

func checkRead(r *rig) { r.pair(mib).copy(list(segment{0, 0, 4 * kib})) }

func checkProgress(r *rig) {
	busy := r.pair(mib)
	idle := busy.reader.dial(busy.source)
	busy.mustRead()
	if moved := busy.reader.ping().Moved; !slices.Contains(moved, busy.id) || slices.Contains(moved, idle.id) {
		r.failf("after a read on connection %d alone, the pong listed %v", busy.id, moved)
	}
	if moved := busy.reader.ping().Moved; len(moved) > 0 {
		r.failf("with no read since the last pong, the next one listed %v", moved)
	}
}

func checkHonestProgress(r *rig) {
	c := r.longPair()
	reads := c.freezeSourceMidRead(c.reader.all())
	for _, d := range reads {
		d.expectHonestProgress()
	}
	c.source.thaw()
	r.settle(reads...)

	c = r.longPair()
	c.source.freeze()
	d := c.fill(span{0, 256 * kib})
	c.reader.settleDown()
	d.expectHonestProgress()
	c.source.thaw()
	r.settle(d)
}

func checkBadCommands(r *rig) {
	c := r.pair(mib)
	refused := func(d *read, why string) {
		if d.wait(); d.ok() {
			r.failf("a read %s was reported ok", why)
		}
	}
	refused(c.start(list(segment{0, 0, 64}, segment{mib - 63, 128, 64})), "past the end of the source")
	refused(c.start(list(segment{0, 0, 64}, segment{128, mib - 63, 64})), "past the end of the destination")
	elsewhere := list(segment{0, 0, 64})
	elsewhere.SrcRegion = 2 // 1 may be the one for probes
	refused(c.start(elsewhere), "from a region that does not exist")

	unknown := &conn{rig: r, id: r.newID(), reader: c.reader, source: c.source}
	refused(unknown.start(list(segment{0, 0, 64})), "on a connection that does not exist")
	unknown.hangUp()
	(&read{conn: c, id: r.newID()}).cancel()
	c.reader.plugin.Send(&pluginpb.Command{}) // how a later version's command looks to this one

	r.must(c.reader.verify())
	c.mustRead()
}
