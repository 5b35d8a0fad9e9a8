package consumer

import (
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// redialStalls is how many stall times pass before a transport that failed to connect is dialed
// again. Meanwhile pulls use the next transport.
const redialStalls = 6

// A route is the state of one of our transports towards one peer.
type route struct {
	conn        *conn // being dialed, or open for new reads
	dialFailure *dialFailure
	crashes     int // how often our plugin has crashed while dialing, since a dial last worked
}

// A dialFailure records a dial that failed although both plugins were alive, or that keeps crashing
// ours. It is forgotten when the plugin at either end restarts.
type dialFailure struct {
	why        string
	id         uint64        // an errand that began to wait after this id may dial again as a last resort. With 0, any may
	redialAt   time.Duration // 0 if the plugin says that it will never work
	ourEpoch   uint64        // 0 if it outlasts restarts of our plugin
	theirEpoch uint64
}

func (f *dialFailure) expired(ours *plugins.Plugin, theirs *peerpb.Transport) bool {
	return f.ourEpoch != 0 && f.ourEpoch != ours.Epoch() || f.theirEpoch != theirs.GetEpoch()
}

// routing is the state that chooseRoute keeps for one errand.
type routing struct {
	waitingSince uint64 // an id from when its present attempt began, to compare with dialFailure.id
	failures     int    // the attempts that it has used up
	failedOn     *plugins.Plugin
	dialing      *conn // the connection that it waits for
	queuedOn     *conn // the connection in whose window it waits for room
	dialCrashes  int
}

func (p *peer) route(ours *plugins.Plugin) *route {
	if p.routes[ours.ID] == nil {
		p.routes[ours.ID] = &route{}
	}
	return p.routes[ours.ID]
}

// start begins an attempt at the present round. It starts the read, leaves the errand waiting, or fails it.
func (e *errand) start() {
	if e.moveTo(waiting) {
		e.waitingSince = e.peer.side.clock.NewID()
		e.chooseRoute()
	}
}

// retry starts the errand again if it has attempts left, and otherwise fails it.
func (e *errand) retry(on *plugins.Plugin, f core.Failure) {
	if e.failures++; e.failures >= e.peer.side.cfg.Attempts {
		e.owner.fail(f)
		return
	}
	e.failedOn = on
	e.start()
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
// the transport on which the errand last failed, and any whose dial has failed. If that leaves none, the
// second pass skips only those whose dial failed during this attempt, so that an old failure never fails a pull.
func (e *errand) chooseRoute() {
	p, s := e.peer, e.peer.side
	e.dialing = nil
	var reasons, bypassed []string
	for _, lastResort := range []bool{false, true} {
		reasons, bypassed = reasons[:0], bypassed[:0]
		for _, ours := range s.plugins.InUse() {
			rt, theirs := p.route(ours), p.transport(ours.Name)
			if rt.dialFailure != nil && rt.dialFailure.expired(ours, theirs) {
				rt.dialFailure = nil
			}
			bothReady := ours.State() == plugins.Ready && theirs.GetState() == plugins.Ready

			var why string
			switch f := rt.dialFailure; {
			case theirs == nil:
				why = "the peer does not have it"
			case ours.State() == plugins.Down:
				why = "our plugin cannot start: " + ours.WhyNotReady()
			case theirs.State == plugins.Down:
				why = "the peer's plugin cannot start"
			case f != nil && (!lastResort || f.id > e.waitingSince):
				if why = f.why; bothReady && rt.conn == nil && f.redialAt != 0 && s.clock.Now() >= f.redialAt {
					p.dial(ours, theirs)
				}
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
				if e.failedOn == nil {
					p.recordTransport(ours.Name, reasons, bypassed)
				}
				rt.conn.enqueue(e)
				return
			}
			reasons = append(reasons, ours.Name+": "+why)
			otherMachine := ours.Info().LocalOnly && rt.dialFailure != nil && rt.dialFailure.redialAt == 0
			if theirs != nil && !otherMachine {
				bypassed = append(bypassed, ours.Name)
			}
		}
	}
	e.owner.fail(core.Failf(core.NoTransport, "no transport connects to %s (%s)", p, strings.Join(reasons, "; ")))
}

// recordTransport notes the transport that an errand was given. reasons says why each preferred one was
// passed over, and bypassed names those among them that ought to work.
func (p *peer) recordTransport(transport string, reasons, bypassed []string) {
	for _, name := range bypassed {
		p.side.io.Bypassed(name)
	}
	changed := p.lastTransport != transport
	if p.lastTransport, p.fallbackReason = transport, strings.Join(reasons, "; "); changed && len(reasons) > 0 {
		p.side.io.FellBack(p.address, transport, p.fallbackReason, len(bypassed) == 0)
	}
}
