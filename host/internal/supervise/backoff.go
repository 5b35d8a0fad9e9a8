package supervise

import "time"

// A backoff spaces out the restarts of a plugin that keeps failing. The first is immediate. A
// successful start does not reset it, since the next read may crash the plugin again.
type backoff struct {
	first, limit time.Duration
	stable       time.Duration // an uptime this long resets the backoff
	pause        time.Duration
}

// ran records how long the plugin lived.
func (b *backoff) ran(d time.Duration) {
	if d >= b.stable {
		b.pause = 0
	}
}

// next returns how long to wait after a failure.
func (b *backoff) next() time.Duration {
	pause := b.pause
	b.pause = min(max(2*pause, b.first), b.limit)
	return pause
}
