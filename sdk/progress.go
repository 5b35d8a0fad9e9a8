package sdk

import (
	"context"
	"sync/atomic"
)

// Progress tells the host that so many more bytes of a running [Conn.Read] have landed. ctx is the
// one that Read was given, or derived from it; with any other, Progress does nothing. It is cheap,
// and safe from any goroutine.
//
// It is optional. Without it the host sees only whole slices, and takes a link on which none
// finishes within the stall time for a dead one.
func Progress(ctx context.Context, bytes int) {
	if m, ok := ctx.Value(meterKey{}).(*meter); ok && bytes > 0 {
		m.add(int64(bytes))
	}
}

// Arriving tells the host that bytes of a running [Conn.Read] have come that cannot land yet, such as
// the start of an encrypted record. The link then does not count as stalled. It is used like [Progress].
func Arriving(ctx context.Context) {
	if m, ok := ctx.Value(meterKey{}).(*meter); ok && m.left.Load() > 0 {
		m.read.connection.moved.Store(true)
	}
}

type meterKey struct{}

// A meter is the context of one slice, and counts its bytes towards its read.
type meter struct {
	context.Context
	read *read
	left atomic.Int64 // negative once the transport has reported more than the slice holds
}

func newMeter(r *read, bytes int) *meter {
	m := &meter{Context: r.ctx, read: r}
	m.left.Store(int64(bytes))
	return m
}

func (m *meter) Value(key any) any {
	if key == (meterKey{}) {
		return m
	}
	return m.Context.Value(key)
}

// add counts no more than the slice holds, so that a transport cannot report progress for ever.
func (m *meter) add(bytes int64) {
	if bytes = min(bytes, m.left.Add(-bytes)+bytes); bytes > 0 {
		m.read.landed.Add(bytes)
		m.read.connection.moved.Store(true)
	}
}
