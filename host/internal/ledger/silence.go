package ledger

import "time"

// A spare is a second link to a peer whose first has fallen silent. The silence may be the peer's,
// or only the link's: a middlebox has forgotten it, or its name has moved to another machine. So
// both are kept, and whichever speaks first is used. Only silence opens one, and never a ticket.
type spare struct {
	link     uint64 // 0 if there is none
	openedAt time.Duration
	lastSign time.Duration
}

// trySpare opens a spare if requests wait on a link that has left a heartbeat unanswered. One that
// gets nowhere is replaced, since the name may have moved only just now.
func (l *Ledger) trySpare(p *peer) {
	patience := l.heartbeat()
	switch {
	case p.link == 0 || p.linkSilence < 2*patience || p.idle():
	case p.spare.link != 0 && l.now-p.spare.lastSign < patience:
	default:
		l.dropSpare(p)
		p.spare = spare{link: l.openLink(p), openedAt: l.now, lastSign: l.now}
	}
}

func (l *Ledger) dropSpare(p *peer) {
	l.closeLink(p.spare.link)
	p.spare = spare{}
}

// switchToSpare makes the spare the peer's link, which is about to be welcomed.
func (l *Ledger) switchToSpare(p *peer) {
	l.closeLink(p.link)
	p.link, p.connectedAt, p.welcomed, p.spare = p.spare.link, p.spare.openedAt, false, spare{}
}

// LinkAlive handles a sign of life on a link: it has connected, or bytes have arrived on it.
func (l *Ledger) LinkAlive(link uint64) {
	switch p := l.links[link]; {
	case p == nil:
	case link == p.spare.link:
		p.spare.lastSign = l.now // not the peer: the kernel of a frozen one accepts connections too
	default:
		p.silence, p.linkSilence = 0, 0
		l.dropSpare(p)
	}
}

// helloCrowdedOut reports whether a link that ended before its welcome was timed out by the producer,
// behind payload that is still arriving. A refusal comes at once.
func (l *Ledger) helloCrowdedOut(p *peer) bool {
	for _, ours := range l.slots {
		for _, c := range ours.conns {
			if c.peer == p && len(c.reads) > 0 && c.rate > 0 {
				return l.now-p.connectedAt >= l.cfg.Stall/2
			}
		}
	}
	return false
}

// linkCrowdedOut reports whether a peer's payload arrives while its link leaves a heartbeat unanswered.
func (l *Ledger) linkCrowdedOut(p *peer) bool {
	unanswered := 2 * l.heartbeat()
	return p.linkSilence >= unanswered && p.silence < unanswered
}

// failSilent fails the pulls of a peer that has been silent for the stall time, and removes it.
// Claims that have only just come may be for the name's next machine, so they get their own time.
func (l *Ledger) failSilent(p *peer) {
	f := failf(Stalled, "nothing came from %s for %s: it is frozen or cut off", p, l.cfg.Stall)
	if p.producer == nil {
		f = failf(PeerLost, "%s did not answer our hello within %s", p, l.cfg.Stall)
	}
	p.silence = 0
	for _, s := range sortedByKey(p.sources) {
		if waited := l.now - s.attached; s.phase == claiming && waited < l.cfg.Stall/2 {
			p.silence = max(p.silence, waited)
		} else {
			l.fail(s.pull, f)
		}
	}
	if len(p.sources) == 0 {
		l.removePeer(p)
	}
}
