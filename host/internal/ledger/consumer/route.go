package consumer

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
)

// A path is good only when payload has crossed it. A handshake proves nothing, since small packets pass
// where large ones do not. So a transport is set aside for a peer if its dial fails, and also if it connects
// and then moves nothing. Pulls use the next transport meanwhile, and come back when a probe has got through.

// pauseStalls is how many stall times pass before a transport that was set aside is probed.
const pauseStalls = 6

// maxDoublings bounds how often that pause doubles for a transport whose tests do harm.
const maxDoublings = 5

// A route is the state of one of our transports towards one peer.
type route struct {
	conn    *conn  // being dialed, or open for new reads
	aside   *aside // nil unless the route is set aside
	probing bool   // in the background

	dialCrashes int // how often our plugin has crashed while it dialed, since a dial last worked
	harms       int // how many tests of the route have cost a fence, a crash or a pull, since a read last worked
}

// An aside says why a route is set aside. It is forgotten when the peer's plugin restarts.
type aside struct {
	why        string
	id         uint64        // from when it was set aside
	forAnyone  bool          // any errand may use the route as a last resort, and not only those that began to wait after id
	probeAt    time.Duration // 0 if the plugin says that it will never work
	ourEpoch   uint64        // if not 0, it is also forgotten when our plugin restarts
	theirEpoch uint64
}

// isAside reports whether a route is set aside, and first forgets a reason that a restart has outdated.
func (p *peer) isAside(ours *plugins.Plugin) bool {
	rt := p.route(ours)
	if a := rt.aside; a != nil && (a.ourEpoch != 0 && a.ourEpoch != ours.Epoch() || a.theirEpoch != p.transport(ours.Name).GetEpoch()) {
		rt.aside = nil
	}
	return rt.aside != nil
}

// failedAt returns the id from when the route was set aside, or 0.
func (rt *route) failedAt() uint64 {
	if rt.aside == nil {
		return 0
	}
	return rt.aside.id
}

// setAside sets the connection's route aside, until a probe succeeds.
func (c *conn) setAside(why string) *aside {
	s, rt := c.peer.side, c.route
	rt.aside = &aside{why: why, id: s.clock.NewID(), theirEpoch: c.theirEpoch}
	rt.postponeProbe(s)
	return rt.aside
}

func (rt *route) postponeProbe(s *Side) {
	rt.aside.probeAt = s.clock.Now() + pauseStalls*s.cfg.Stall<<min(rt.harms, maxDoublings)
}

// noteHarm makes tests of a route that is set aside rarer, since the last one has hurt other requests.
func (c *conn) noteHarm() {
	if rt := c.route; rt.aside != nil && !c.harmed {
		c.harmed = true
		rt.harms++
		rt.postponeProbe(c.peer.side)
	}
}

// probeIfDue tests a route that is set aside. Only an errand that passes the route by calls it, so a peer
// that is not in use is not probed.
func (p *peer) probeIfDue(ours *plugins.Plugin) {
	s, rt := p.side, p.route(ours)
	if rt.probing || rt.aside.probeAt == 0 || s.clock.Now() < rt.aside.probeAt {
		return
	}
	rt.probing = true
	rt.postponeProbe(s)
	s.startProbe(p.address, []string{ours.Name}, func(Outcome) { rt.probing = false })
}

// routing is the state that chooseRoute keeps for one errand.
type routing struct {
	allowed      func(*plugins.Plugin) bool // set for a probe, which may not use every transport
	waitingSince uint64                     // an id from when its present attempt began, to compare with aside.id
	failedOn     *plugins.Plugin
	dialing      *conn // the connection that it waits for
	queuedOn     *conn // the connection in whose window it waits for room
	dialCrashes  int
	passedOver   string // why it was not given a more preferred transport
}

func (r *routing) isProbe() bool { return r.allowed != nil }

func (p *peer) route(ours *plugins.Plugin) *route {
	if p.routes[ours.ID] == nil {
		p.routes[ours.ID] = &route{}
	}
	return p.routes[ours.ID]
}

// dialAhead connects the transport that a pull would take, while its claim is on its way or its engine still
// holds it. Only a route that has not failed is tried so.
func (p *peer) dialAhead() {
	if p.producer == nil || len(p.producer.overlaps) == 0 || !p.hasSource() {
		return
	}
	for _, ours := range p.side.plugins.InUse() {
		rt, theirs := p.route(ours), p.transport(ours.Name)
		if theirs == nil || p.isAside(ours) {
			continue
		}
		if rt.conn == nil && rt.dialCrashes == 0 && ours.State() == plugins.Ready && theirs.GetState() == plugins.Ready {
			p.dial(ours, theirs)
		}
		return
	}
}

func (p *peer) hasSource() bool {
	for id := range p.errands {
		if p.source(id) != nil {
			return true
		}
	}
	return false
}

// start begins an attempt at the present round. It starts the read, leaves the errand waiting, or fails it.
func (e *errand) start() {
	if e.moveTo(waiting) {
		e.waitingSince = e.peer.side.clock.NewID()
		e.chooseRoute()
	}
}

// retry starts the errand again if its owner wants another attempt, and otherwise fails it.
func (e *errand) retry(on *plugins.Plugin, f core.Failure) {
	if e.spendAttempt(on, f) {
		e.start()
	}
}

// spendAttempt is the first half of retry. It reports whether the errand goes on.
func (e *errand) spendAttempt(on *plugins.Plugin, f core.Failure) (goesOn bool) {
	if e.failedOn, goesOn = on, e.owner.mayRetry(on, f); !goesOn {
		e.owner.fail(f)
	}
	return goesOn
}

// rerouteWaiting runs chooseRoute again for each of the peer's waiting errands.
func (p *peer) rerouteWaiting() {
	for _, e := range core.Sorted(p.errands) {
		if e.in(waiting) {
			e.chooseRoute()
		}
	}
}

// chooseRoute gives the errand to the first usable transport, in order of preference. The first pass skips
// the transport on which the errand last failed, and any that is set aside. If that leaves none, the second
// pass skips only those that were set aside during this attempt, so that an old failure never fails a pull.
// It begins with the one whose failure is oldest, or else one that never works would hide those that have healed.
func (e *errand) chooseRoute() {
	p, s := e.peer, e.peer.side
	e.dialing = nil
	var reasons, bypassed []string
	for _, lastResort := range []bool{false, true} {
		reasons, bypassed = reasons[:0], bypassed[:0]
		order := s.plugins.InUse()
		if lastResort {
			order = slices.Clone(order)
			slices.SortStableFunc(order, func(a, b *plugins.Plugin) int { return cmp.Compare(p.route(a).failedAt(), p.route(b).failedAt()) })
		}
		for _, ours := range order {
			if e.isProbe() && !e.allowed(ours) {
				continue
			}
			rt, theirs := p.route(ours), p.transport(ours.Name)
			isAside := p.isAside(ours)
			bothReady := ours.State() == plugins.Ready && theirs.GetState() == plugins.Ready

			var why string
			switch a := rt.aside; {
			case theirs == nil:
				why = "the peer does not have it"
			case ours.State() == plugins.Down:
				why = "our plugin cannot start: " + ours.WhyNotReady()
			case theirs.State == plugins.Down:
				why = "the peer's plugin cannot start"
			case isAside && (!lastResort || !a.forAnyone && a.id > e.waitingSince):
				why = a.why
			case e.failedOn == ours && !lastResort:
				continue
			case !bothReady:
				return
			case rt.conn == nil || !rt.conn.open:
				if rt.conn == nil {
					p.dial(ours, theirs)
				}
				e.dialing = rt.conn
				return
			default:
				e.use(rt.conn, reasons, bypassed)
				return
			}
			reasons = append(reasons, ours.Name+": "+why)
			otherMachine := ours.Info().LocalOnly && isAside && rt.aside.probeAt == 0
			if theirs != nil && !otherMachine {
				bypassed = append(bypassed, ours.Name)
			}
		}
	}
	f := core.Failf(core.NoTransport, "no transport works with %s", p)
	if len(reasons) > 0 {
		f.Cause += " (" + strings.Join(reasons, "; ") + ")"
	}
	e.owner.fail(f)
}

// use gives the errand to a connection. reasons says why each preferred transport was passed over, and
// bypassed names those among them that ought to work.
func (e *errand) use(c *conn, reasons, bypassed []string) {
	p := e.peer
	if e.passedOver = strings.Join(reasons, "; "); !e.isProbe() {
		if e.failedOn == nil || len(reasons) > 0 {
			p.recordTransport(c.carrier.Name, e.passedOver, bypassed)
		}
		for _, ours := range p.side.plugins.InUse() {
			if ours == c.carrier.Plugin {
				break
			}
			if p.isAside(ours) && ours.State() == plugins.Ready && p.transport(ours.Name).GetState() == plugins.Ready {
				p.probeIfDue(ours)
			}
		}
	}
	c.enqueue(e)
}

// recordTransport notes the transport that a pull was given.
func (p *peer) recordTransport(transport, reasons string, bypassed []string) {
	for _, name := range bypassed {
		p.side.io.Bypassed(name)
	}
	changed := p.lastTransport != transport
	if p.lastTransport, p.fallbackReason = transport, reasons; changed && reasons != "" {
		p.side.io.FellBack(p.address, transport, reasons, len(bypassed) == 0)
	}
}
