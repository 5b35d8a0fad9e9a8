package ledger

// DefaultWindow is how many blocks may be in flight on one connection before further pulls queue. It
// bounds the plans that a plugin holds.
const DefaultWindow = 1 << 16

// A pull of at most Window/smallPullDivisor blocks never queues.
const smallPullDivisor = 4096

// windowCost is a pull's part of the window. It is capped so that no single pull fills it.
func (l *Ledger) windowCost(p *pull) int { return min(p.blocks, max(l.cfg.Window/4, 1)) }

// enqueue starts a read on an open connection, now or when its window has room.
func (l *Ledger) enqueue(s *source, c *conn) {
	switch {
	case c.load < l.cfg.Window || s.pull.blocks <= l.cfg.Window/smallPullDivisor:
		s.queuedOn = nil
		l.startRead(s, c)
	case s.queuedOn != c:
		s.queuedOn, c.queue = c, append(c.queue, s)
	}
}

// dequeue starts queued sources while the window has room. If the connection takes no more reads, it
// routes all of them again.
func (l *Ledger) dequeue(c *conn) {
	for len(c.queue) > 0 && (c.load < l.cfg.Window || c.route.conn != c) {
		s := c.queue[0]
		if c.queue[0], c.queue = nil, c.queue[1:]; s.queuedOn == c {
			s.queuedOn = nil
			l.chooseRoute(s)
		}
	}
}
