package sdk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A peer is one connection and the reads that share it. Its workers take one slice from each
// read in turn, so a small read does not wait for a large one. They serve no other peer, so one
// that is frozen holds up nothing else.
type peer struct {
	session *session
	sizes   []int // of the peer's regions
	ctx     context.Context
	hangUp  context.CancelFunc
	moved   atomic.Bool // a slice has landed since the last pong
	working sync.WaitGroup

	mu      sync.Mutex
	conn    Conn    // set while reads may start
	queue   []*read // those with slices left, next first
	workers int
}

// A read is one command of the host's. Its peer's lock guards it.
type read struct {
	id      uint64
	peer    *peer
	ctx     context.Context
	stop    context.CancelFunc
	rest    plan.Plan // what no worker has taken yet
	slice   int       // the most that a worker takes at a time
	running int       // slices inside Conn.Read
	err     error
	over    bool // its reply has been decided
}

func newPeer(s *session, dial *pluginpb.Dial) *peer {
	p := &peer{session: s}
	p.ctx, p.hangUp = context.WithCancel(context.Background())
	for _, r := range dial.Regions {
		p.sizes = append(p.sizes, int(r.Size))
	}
	return p
}

// run dials, waits for the host to hang up, and closes the connection.
func (p *peer) run(dial *pluginpb.Dial) {
	conn, err := p.session.transport.Dial(p.ctx, dial.Address)
	if err == nil {
		p.setConn(conn)
	}
	p.session.send(&pluginpb.Report{Kind: &pluginpb.Report_Dialed{
		Dialed: &pluginpb.Dialed{Conn: dial.Conn, Error: errorProto(err)},
	}})
	if err != nil {
		return
	}
	<-p.ctx.Done()
	p.setConn(nil)
	p.working.Wait()
	if err := conn.Close(); err != nil {
		p.session.log.Warn("closing a connection failed", "error", err)
	}
}

func (p *peer) setConn(conn Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conn = conn
}

// start queues a read. If it returns an error, the read has not been answered.
func (p *peer) start(command *pluginpb.Read) error {
	checked, err := checkedPlan(command.Plan, p.sizes, p.session.sizes)
	if err != nil {
		return err
	}
	if checked.Bytes == 0 {
		p.session.done(command.Id, nil)
		return nil
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	conn := p.conn
	if conn == nil {
		return fmt.Errorf("connection %d is not open", command.Conn)
	}
	limits := p.session.limits
	r := &read{id: command.Id, peer: p, rest: checked, slice: limits.SliceBytes}
	if p.workers == 0 { // on a busy connection, more slices would only mean more turns to wait for
		r.slice = sliceBytes(checked.Bytes, limits)
	}
	r.ctx, r.stop = context.WithCancel(p.ctx)
	p.session.reads.Store(r.id, r)
	p.queue = append(p.queue, r)

	for left := checked.Bytes; left > 0 && p.workers < limits.Parallel; left -= r.slice {
		p.workers++
		p.working.Go(func() { p.work(conn) })
	}
	return nil
}

// sliceBytes returns slices small enough that all workers share a read of that size, as long as
// each share takes longer than waking a thread for it.
func sliceBytes(size int, limits Limits) int {
	const least = 512 << 10
	shares := (size-1)/limits.Parallel/least + 1
	return min(shares*least, limits.SliceBytes)
}

func (p *peer) work(conn Conn) {
	var others yielder
	for first := true; ; first = false {
		r, slice := p.next()
		if r == nil {
			return
		}
		if !first {
			others.yield()
		}
		err := r.ctx.Err()
		if err == nil {
			err = conn.Read(r.ctx, Plan{slice})
		}
		if err == nil {
			p.moved.Store(true)
		}
		p.update(r, -1, err)
	}
}

// next takes a slice from the read whose turn it is. With none left, the worker retires.
func (p *peer) next() (r *read, slice plan.Plan) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.queue) == 0 {
		p.workers--
		return nil, slice
	}
	r, p.queue[0] = p.queue[0], nil
	p.queue = p.queue[1:]
	slice, r.rest = r.rest.Cut(r.slice)
	if r.rest.Bytes > 0 {
		p.queue = append(p.queue, r)
	}
	r.running++
	return r, slice
}

func (p *peer) cancel(r *read) { p.update(r, 0, context.Canceled) }

// update records a change in r's running slices and perhaps an error, and answers the host when
// r is over. That is only once no slice of it is running, unless the plugin has to be killed anyway.
func (p *peer) update(r *read, running int, err error) {
	p.mu.Lock()
	r.running += running
	notStopped := errors.Is(err, ErrNotStopped)
	switch {
	case err != nil && r.err == nil:
		r.err = err
		r.stop()
		if r.rest.Bytes > 0 {
			r.rest = plan.Plan{}
			p.queue = slices.DeleteFunc(p.queue, func(q *read) bool { return q == r })
		}
	case notStopped:
		r.err = fmt.Errorf("%w; %w", r.err, err)
	}
	over := !r.over && (notStopped || r.running == 0 && r.rest.Bytes == 0)
	r.over = r.over || over
	result := r.err
	p.mu.Unlock()

	if over {
		r.stop()
		p.session.done(r.id, result)
	}
}
