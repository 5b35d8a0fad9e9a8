package consumer

import (
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/liveness"
)

// A spare is a second link to a peer whose first has fallen silent. The silence may be the peer's, or only
// the link's: a middlebox has forgotten it, or the peer's name has moved to another machine. So both links
// are kept, and whichever speaks first is used.
type spare struct {
	link     uint64 // 0 if there is none
	openedAt time.Duration
	watch    liveness.Watch
}

// trySpare opens a spare if something waits on a link that is overdue. A spare that is overdue itself is
// replaced, since the name may have moved only just now.
func (p *peer) trySpare() {
	s := p.side
	needed := p.link != 0 && p.linkWatch.Overdue(s.linkPatience()) && !p.idle()
	if needed && (p.spare.link == 0 || p.spare.watch.Overdue(s.heartbeat())) {
		p.dropSpare()
		p.spare = spare{link: p.openLink(), openedAt: s.clock.Now(), watch: liveness.NewWatch(s.clock)}
	}
}

func (p *peer) dropSpare() {
	p.side.closeLink(p.spare.link)
	p.spare = spare{}
}

// switchToSpare makes the spare the peer's link. It is called when a welcome arrives on the spare.
func (p *peer) switchToSpare() {
	p.side.closeLink(p.link)
	p.link, p.connectedAt, p.welcomed, p.spare = p.spare.link, p.spare.openedAt, false, spare{}
}
