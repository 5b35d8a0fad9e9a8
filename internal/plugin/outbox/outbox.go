// Package outbox puts a queue in front of a stream, so that a sender never waits for a reader
// that may be frozen.
package outbox

import (
	"context"
	"errors"
	"sync"
)

// limit is several messages for each request that a host can have live. Only a reader that
// has stopped reading gets there.
const limit = 1 << 20

// ErrFull ends an outbox whose reader has fallen too far behind.
var ErrFull = errors.New("the other end has stopped reading")

// An Outbox keeps messages in order until Run sends them.
type Outbox[T any] struct {
	wake chan struct{}

	mu     sync.Mutex
	queue  []T
	closed bool
	err    error
}

// New returns an empty outbox.
func New[T any]() *Outbox[T] { return &Outbox[T]{wake: make(chan struct{}, 1)} }

// Put queues m and returns at once. A closed outbox drops it.
func (o *Outbox[T]) Put(m T) {
	o.mu.Lock()
	switch {
	case o.closed:
	case len(o.queue) >= limit:
		o.queue, o.closed, o.err = nil, true, ErrFull
	default:
		o.queue = append(o.queue, m)
	}
	o.mu.Unlock()
	o.signal()
}

// Close makes Run return once it has sent what is queued.
func (o *Outbox[T]) Close() {
	o.mu.Lock()
	o.closed = true
	o.mu.Unlock()
	o.signal()
}

func (o *Outbox[T]) signal() {
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

// Run sends messages until the outbox is closed, ctx ends or send fails.
func (o *Outbox[T]) Run(ctx context.Context, send func(T) error) error {
	defer o.Close()
	var batch []T
	for {
		select {
		case <-o.wake:
		case <-ctx.Done():
			return ctx.Err()
		}
		o.mu.Lock()
		batch, o.queue = o.queue, batch[:0]
		closed, err := o.closed, o.err
		o.mu.Unlock()
		for _, m := range batch {
			if err := send(m); err != nil {
				return err
			}
		}
		if closed {
			return err
		}
		clear(batch)
	}
}
