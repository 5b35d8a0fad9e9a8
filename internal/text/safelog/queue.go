package safelog

import (
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

const (
	queuedLines = 1024
	// flushTimeout is how long a line may take before its log counts as blocked.
	flushTimeout = time.Second
)

// A Queue writes lines from a goroutine that runs while there are any. A log can block, as on a pipe
// that nobody reads, and nothing else may wait for it. The zero value is ready for use.
type Queue struct {
	mu      sync.Mutex
	lines   []func()
	dropped int
	report  func(dropped int)
	began   time.Time     // of the line that is being written
	idle    chan struct{} // closed when the goroutine ends; nil if there is none
}

// Put queues a line, or drops it if the queue is full.
func (q *Queue) Put(write func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) >= queuedLines {
		q.dropped++
		return
	}
	q.lines = append(q.lines, write)
	if q.idle == nil {
		q.idle, q.began = make(chan struct{}), time.Now()
		go func() {
			for write := q.next(); write != nil; write = q.next() {
				write()
			}
		}()
	}
}

func (q *Queue) next() (write func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lines) == 0 {
		close(q.idle)
		q.idle, q.lines = nil, nil
		return nil
	}
	write, q.lines, q.began = q.lines[0], q.lines[1:], time.Now()
	if dropped := q.dropped; dropped > 0 && q.report != nil {
		q.lines, q.dropped = append(q.lines, func() { q.report(dropped) }), 0 // it stands where they would have
	}
	return write
}

// Flush waits for the queued lines for up to flushTimeout, and not at all if the log has been
// blocked for that long already.
func (q *Queue) Flush() {
	q.mu.Lock()
	idle, deadline := q.idle, q.began.Add(flushTimeout)
	q.mu.Unlock()
	if idle != nil {
		select {
		case <-idle:
		case <-time.After(time.Until(deadline)):
		}
	}
}

// A Queued logger never blocks. The loggers derived from it share its queue.
type Queued struct {
	hclog.Logger
	*Queue
}

// NewQueued puts a queue before log, unless it has one. Dropped lines are counted, and the count is
// logged once log takes lines again.
func NewQueued(log hclog.Logger) Queued {
	if queued, ok := log.(Queued); ok {
		return queued
	}
	return Queued{log, &Queue{report: func(dropped int) {
		log.Log(max(hclog.Warn, log.GetLevel()), "log lines were dropped while the log was blocked", "count", dropped)
	}}}
}

// Log queues a line. The caller must not change args afterwards.
func (l Queued) Log(level hclog.Level, msg string, args ...any) {
	if level >= l.GetLevel() {
		l.Put(func() { l.Logger.Log(level, msg, args...) })
	}
}

func (l Queued) Trace(msg string, args ...any) { l.Log(hclog.Trace, msg, args...) }
func (l Queued) Debug(msg string, args ...any) { l.Log(hclog.Debug, msg, args...) }
func (l Queued) Info(msg string, args ...any)  { l.Log(hclog.Info, msg, args...) }
func (l Queued) Warn(msg string, args ...any)  { l.Log(hclog.Warn, msg, args...) }
func (l Queued) Error(msg string, args ...any) { l.Log(hclog.Error, msg, args...) }

func (l Queued) With(args ...any) hclog.Logger  { return Queued{l.Logger.With(args...), l.Queue} }
func (l Queued) Named(name string) hclog.Logger { return Queued{l.Logger.Named(name), l.Queue} }
