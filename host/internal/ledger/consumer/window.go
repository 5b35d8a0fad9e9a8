package consumer

// DefaultWindow is how many blocks may be in flight on one connection before further pulls queue. It
// bounds the memory that a plugin needs for plans.
const DefaultWindow = 1 << 16

// A pull of at most Window/smallPullDivisor blocks never queues.
const smallPullDivisor = 4096

// A window limits the reads that a plugin has on one connection.
type window struct {
	used  int       // the sum of its reads' costs
	queue []*errand // waiting for room. An entry counts only while its queuedOn is this connection
}

// cost returns an errand's part of the window. It is capped so that no single pull fills the window.
func (c *conn) cost(e *errand) int { return min(e.blocks, max(c.peer.side.cfg.Window/4, 1)) }

// enqueue starts a read on an open connection, now or when its window has room.
func (c *conn) enqueue(e *errand) {
	switch size := c.peer.side.cfg.Window; {
	case c.used < size || e.blocks <= size/smallPullDivisor:
		e.queuedOn = nil
		c.startRead(e)
	case e.queuedOn != c:
		e.queuedOn, c.queue = c, append(c.queue, e)
	}
}

// dequeue starts queued errands while the window has room. If the connection takes no more reads, it
// routes all of them again.
func (c *conn) dequeue() {
	for len(c.queue) > 0 && (c.used < c.peer.side.cfg.Window || !c.routed()) {
		e := c.queue[0]
		if c.queue[0], c.queue = nil, c.queue[1:]; e.queuedOn == c {
			e.queuedOn = nil
			e.chooseRoute()
		}
	}
}
