package sim

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A backend is how one transport behaves.
type backend struct {
	name   string
	local  bool // it reaches only the same machine
	counts bool // it reports bytes within a slice and for each read, and serves reads in order
	probes bool // it has a region for probes
	cancel cancelStyle
	orphan orphanStyle
}

// What a read does when it is cancelled.
type cancelStyle int

const (
	stops cancelStyle = iota
	ignores
	reportsNotStopped // it answers "not stopped", and goes on writing
)

// What a read does when the plugin at its source dies.
type orphanStyle int

const (
	fails orphanStyle = iota
	finishes
	hangs
)

// A plugin is one process. It writes to its host's arena for as long as it is not dead.
type plugin struct {
	process
	host *host
	*supervisor
	epoch        uint64
	ending       bool
	survivesKill bool // SIGKILL does nothing to it

	conns   map[uint64]*plugin
	reads   map[uint64]*read
	moved   []uint64
	in, out pipe
}

type read struct {
	id, conn    uint64
	from        *plugin
	rest        plan.Plan
	size, slice int
	arrived     float64  // over a slow link, and not yet copied
	request     *request // nil for a probe
}

const probeBytes = 4 * vector

type segment struct{ Src, Dst, Len int }

func (p *plugin) String() string {
	return fmt.Sprintf("%s/%s/%d", p.host.incarnation, p.host.backends[p.transport].name, p.epoch)
}

// launch starts a plugin, as the supervisor would.
func (h *host) launch(s *supervisor) {
	h.step(func(l *ledger.Ledger) {
		switch {
		case s.released:
		case h.active(cannotStart, h.node, nil) != nil:
			l.Plugins.Failed(s.id, "it is broken")
			h.mustRunAfter(100*ms, func() { h.launch(s) })
		default:
			p := &plugin{host: h, supervisor: s, conns: map[uint64]*plugin{}, reads: map[uint64]*read{}}
			s.plugin, h.listening = p, append(h.listening, p)
			info := plugins.Info{Address: []byte(strconv.Itoa(len(h.listening) - 1))}
			if h.backends[s.transport].probes {
				info.ProbeBytes = probeBytes
			}
			p.epoch = l.Plugins.Up(s.id, info)
		}
	})
}

// end is the supervisor's side of a death or a fence. A killed plugin can write for a while yet.
func (p *plugin) end(crashed bool) {
	h := p.host
	if p.dead = p.dead || crashed && !p.survivesKill; p.ending {
		return
	}
	p.ending = true
	wait := h.upTo(pick(h.run, []time.Duration{20 * ms, 400 * ms}))
	if p.survivesKill {
		wait = fenceTime
	}
	h.mustRunAfter(wait, func() {
		p.dead = !p.survivesKill
		h.logf("%s is down", p)
		h.step(func(l *ledger.Ledger) {
			l.Plugins.Down(p.id, "died", p.survivesKill)
			h.mustRunAfter(30*ms, func() { h.launch(p.supervisor) })
		})
	})
}

func (h *host) Fence(id plugins.ID, f plugins.Fence) {
	h.logf("%s is fenced: %+v", h.supervisors[id].plugin, f)
	if f.Deliberate {
		h.outcomes["deliberate fence"]++
	}
	if f.Unwell {
		h.checkUnwell(h.supervisors[id].plugin)
	}
	h.supervisors[id].plugin.end(false)
}

func (h *host) Command(id plugins.ID, c *pluginpb.Command) {
	p := h.supervisors[id].plugin
	var r *read
	if m := c.GetRead(); m != nil {
		r = h.newRead(m)
	}
	p.in.send(h.run, h.upTo(ms), func() { p.take(func() { p.handle(c, r) }) })
}

// newRead finds out which request a read is for, by where it first writes.
func (h *host) newRead(m *pluginpb.Read) *read {
	rest, err := plan.FromProto(m.Plan)
	if err != nil {
		h.violated("%s made a bad plan: %v", h.node, err)
	}
	r := &read{id: m.Id, conn: m.Conn, rest: rest, size: rest.Bytes, slice: max(rest.Bytes/(1+h.IntN(4))&^(vector-1), vector)}
	if rest.SrcRegion != 0 && rest.DstRegion != 0 {
		h.outcomes["probe with payload"]++
		return r
	}
	if r.request = h.owners[rest.Runs[0].Dst/vector]; r.request == nil || r.request.ended {
		h.violated("%s started a read into vectors that no live pull has", h.node)
	}
	r.request.reads++
	return r
}

func (p *plugin) handle(c *pluginpb.Command, r *read) {
	h := p.host
	if h.print != nil && c.GetPing() == nil {
		h.logf("    plugin %s: %s", p, describe(c))
	}
	switch m := c.Kind.(type) {
	case *pluginpb.Command_Ping:
		pong := &pluginpb.Pong{Seq: m.Ping.Seq, Moved: p.moved}
		for id, r := range p.reads { // the order does not matter to a host
			if r.landed() > 0 && h.backends[p.transport].counts {
				pong.Landed = append(pong.Landed, &pluginpb.Landed{Id: id, Bytes: uint64(r.landed())})
			}
		}
		p.report(&pluginpb.Report{Kind: &pluginpb.Report_Pong{Pong: pong}})
		p.moved = nil
	case *pluginpb.Command_Dial:
		to, _ := strconv.Atoi(string(m.Dial.Address))
		p.dial(m.Dial.Conn, h.listening[to])
	case *pluginpb.Command_Hangup:
		delete(p.conns, m.Hangup.Conn)
	case *pluginpb.Command_Read:
		if r.from = p.conns[r.conn]; r.from == nil {
			h.violated("%s was told to read on a connection that is not open", p)
		}
		p.reads[r.id] = r
		p.later(r)
	case *pluginpb.Command_Cancel:
		switch r := p.reads[m.Cancel.Id]; {
		case r == nil:
		case h.backends[p.transport].cancel == stops:
			p.finish(r, &pluginpb.Error{Kind: pluginpb.Error_KIND_CANCELLED})
		case h.backends[p.transport].cancel == reportsNotStopped:
			p.reportDone(r, &pluginpb.Error{Kind: pluginpb.Error_KIND_CANCELLED, NotStopped: true})
		}
	}
}

func (p *plugin) dial(conn uint64, to *plugin) {
	h := p.host
	h.after(h.delay(h.node, to.host.node), func() {
		p.take(func() {
			answer := &pluginpb.Dialed{Conn: conn}
			switch {
			case h.backends[p.transport].local && h.node.machine != to.host.node.machine:
				answer.Error = &pluginpb.Error{Kind: pluginpb.Error_KIND_UNREACHABLE, Message: "another machine"}
			case to.dead, h.blocks(firewalled, p, to):
				answer.Error = &pluginpb.Error{Kind: pluginpb.Error_KIND_PEER_GONE, Message: "refused"}
			case to.frozen:
				h.after(100*ms, func() { p.dial(conn, to) })
				return
			default:
				p.conns[conn] = to
			}
			p.report(&pluginpb.Report{Kind: &pluginpb.Report_Dialed{Dialed: answer}})
		})
	})
}

func (p *plugin) later(r *read) {
	h := p.host
	pace := 120 * ms
	if h.faultsOver {
		pace = 2 * ms
	}
	h.after(h.upTo(pace)+h.delay(h.node, r.from.host.node), func() { p.take(func() { p.advance(r, func() { p.later(r) }) }) })
}

// advance copies a read's next slice, if anything comes, and calls again if the read goes on.
func (p *plugin) advance(r *read, again func()) {
	h, b := p.host, p.host.backends[p.transport]
	source := r.from.host
	switch hang := h.active(readsHang, h.node, source.node); {
	case p.reads[r.id] == nil, r.from.dead && b.orphan == hangs, source.vanished:
		return
	case hang != nil:
		hang.effectsUntil = h.now + longTimeout // pulls that queue behind this read stall with it
		return
	case r.from.dead && b.orphan == fails, h.blocks(firewalled, p, r.from):
		p.finish(r, &pluginpb.Error{Kind: pluginpb.Error_KIND_PEER_GONE, Message: "reset"})
		return
	case h.blocks(blackhole, p, r.from), r.from.frozen && b.orphan != finishes, !r.from.dead && !r.from.frozen && !r.hasSlice() && h.slowBetween(h.node, source.node) != nil:
		again()
		return
	case h.active(readsFail, h.node, source.node) != nil:
		if r.request != nil {
			r.request.readFailed = true
		}
		if b.cancel == stops {
			p.finish(r, &pluginpb.Error{Message: "it broke"})
			return
		}
		p.reportDone(r, &pluginpb.Error{Message: "it broke", NotStopped: true})
	}

	var slice plan.Plan
	slice, r.rest = r.rest.Cut(r.slice)
	if r.request != nil {
		h.write(r.request, slice, source)
	}
	r.arrived = max(r.arrived-float64(slice.Bytes), 0)
	p.noteMoved(r)
	if r.rest.Bytes == 0 {
		p.finish(r, nil)
	} else {
		again()
	}
}

func (h *host) write(q *request, slice plan.Plan, source *host) {
	for s := range plan.Segments[segment](slice) {
		h.checkWrite(q, s.Dst, s.Len)
		copy(h.arena[s.Dst:s.Dst+s.Len], source.arena[s.Src:])
		if h.checksum && !q.flipped && h.active(bitsFlip, h.node, source.node) != nil {
			h.arena[s.Dst] ^= 1
			q.flipped = true
		}
	}
}

func (p *plugin) noteMoved(r *read) {
	if p.host.payloadAt[r.from.host] = p.host.now; !slices.Contains(p.moved, r.conn) {
		p.moved = append(p.moved, r.conn)
	}
}

func (p *plugin) finish(r *read, err *pluginpb.Error) {
	delete(p.reads, r.id)
	p.reportDone(r, err)
}

func (p *plugin) reportDone(r *read, err *pluginpb.Error) {
	p.report(&pluginpb.Report{Kind: &pluginpb.Report_Done{Done: &pluginpb.Done{Id: r.id, Error: err}}})
}

// report may deliver after the plugin's end, and may answer twice.
func (p *plugin) report(m *pluginpb.Report) {
	h := p.host
	deliver := func() {
		if h.print != nil && m.GetPong() == nil {
			h.logf("    plugin %s says %s", p, describe(m))
		}
		h.step(func(l *ledger.Ledger) { l.Plugins.Report(p.id, p.epoch, m) })
	}
	p.out.send(h.run, h.upTo(ms), deliver)
	if h.duplicates && m.GetPong() == nil && h.chance(10) {
		h.at(p.out.last+h.upTo(time.Second), deliver)
	}
}

// describe prints a message the same way every time, which protobuf avoids on purpose.
func describe(m any) string { return strings.Join(strings.Fields(fmt.Sprint(m)), " ") }
