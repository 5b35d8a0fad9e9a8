package driver

import (
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

const (
	queuedLines = 1024
	// logFlushTimeout is how long Close waits for a blocked logger.
	logFlushTimeout = time.Second
)

// A logQueue decouples the host from its logger. A logger can block, for example on a pipe that
// nobody reads. Lines are then dropped, so that logging never delays the ledger or a fence.
type logQueue struct {
	lines    chan func()
	written  chan struct{}
	limiters []*safelog.Limiter
}

func newLogQueue() *logQueue {
	q := &logQueue{lines: make(chan func(), queuedLines), written: make(chan struct{})}
	go func() {
		defer close(q.written)
		for write := range q.lines {
			write()
		}
	}()
	return q
}

// limiter returns a rate-limited logger that writes through the queue.
func (q *logQueue) limiter(logger hclog.Logger) *safelog.Limiter {
	l := safelog.NewLimiter(queuedLogger{logger, q})
	q.limiters = append(q.limiters, l)
	return l
}

// close writes what is queued. Nothing may log afterwards.
func (q *logQueue) close() {
	for _, l := range q.limiters {
		l.Flush()
	}
	close(q.lines)
	select {
	case <-q.written:
	case <-time.After(logFlushTimeout):
	}
}

type queuedLogger struct {
	hclog.Logger
	queue *logQueue
}

func (l queuedLogger) Log(level hclog.Level, msg string, args ...any) {
	select {
	case l.queue.lines <- func() { l.Logger.Log(level, msg, args...) }:
	default:
	}
}
