package safelog

import (
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

const (
	window     = 10 * time.Second
	perMessage = 3   // lines with the same message in a window
	perWindow  = 100 // lines of any kind in a window
)

// A Limiter passes a few lines of each kind to a logger and counts the rest.
type Limiter struct {
	log hclog.Logger

	mu      sync.Mutex
	start   time.Time
	seen    map[string]int
	lines   int
	dropped int
}

// NewLimiter returns a Limiter that writes to log.
func NewLimiter(log hclog.Logger) *Limiter {
	return &Limiter{log: log, seen: map[string]int{}}
}

// Log writes a line unless there have been too many, and reports whether it did.
func (l *Limiter) Log(level hclog.Level, msg string, args ...any) bool {
	if level < l.log.GetLevel() {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if now := time.Now(); now.Sub(l.start) >= window {
		l.flush()
		l.start, l.lines = now, 0
		clear(l.seen)
	}
	if l.lines >= perWindow || l.seen[msg] >= perMessage {
		l.dropped++
		return false
	}
	l.lines++
	l.seen[msg]++
	l.log.Log(level, msg, args...)
	return true
}

// Flush logs how many lines have been left out since that was last said.
func (l *Limiter) Flush() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flush()
}

func (l *Limiter) flush() {
	if l.dropped > 0 {
		l.log.Log(hclog.Warn, "repeated log lines were left out", "count", l.dropped)
		l.dropped = 0
	}
}
