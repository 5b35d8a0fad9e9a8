package ledger

// DefaultWindow is how many blocks may be on their way over one connection before further pulls
// wait their turn. It bounds the plans that a plugin holds. It also keeps a backlog from sharing
// the connection so evenly that every pull in it misses its deadline.
const DefaultWindow = 1 << 16

// smallShare is the part of the window under which a pull never waits for room.
const smallShare = 4096

// load is how much of a window a pull takes. No one pull fills it, however large.
func (l *Ledger) load(p *pull) int { return min(len(p.table.Blocks), max(l.cfg.Window/4, 1)) }

// enqueue starts a read on an open connection, now or when its window has room.
func (l *Ledger) enqueue(s *source, c *conn) {
	switch {
	case c.load < l.cfg.Window || len(s.pull.table.Blocks) <= l.cfg.Window/smallShare:
		s.queuedOn = nil
		l.startRead(s, c)
	case s.queuedOn != c:
		s.queuedOn, c.queue = c, append(c.queue, s)
	}
}

// dequeue fills the room that a read has left. If the connection takes no more reads, all that
// wait for it look for another.
func (l *Ledger) dequeue(c *conn) {
	for len(c.queue) > 0 && (c.load < l.cfg.Window || c.way().conn != c) {
		s := c.queue[0]
		if c.queue[0], c.queue = nil, c.queue[1:]; s.queuedOn == c {
			s.queuedOn = nil
			l.choose(s)
		}
	}
}
