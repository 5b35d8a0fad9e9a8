package sdk

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A connection is one dialed Conn and the reads that share it. Its workers serve no other peer,
// so one that is frozen holds up nothing else.
type connection struct {
	session *session
	sizes   []int // of the peer's regions
	ctx     context.Context
	hangUp  context.CancelFunc
	moved   atomic.Bool // bytes have landed since the last pong
	working sync.WaitGroup

	mu      sync.Mutex
	conn    Conn  // set while reads may start
	queue   queue // the reads with slices left
	turns   int   // slices handed out so far
	workers int
}

// A read is one Read command from the host. Its connection's lock guards it.
type read struct {
	id         uint64
	connection *connection
	ctx        context.Context
	stop       context.CancelFunc
	landed     atomic.Int64 // bytes; needs no lock
	rest       plan.Plan    // what no worker has taken yet
	slice      int          // the most that a worker takes at a time
	size       int          // of the whole plan
	queued     *list.Element
	turn       int // the value of connection.turns when it arrived or last got a slice
	running    int // slices inside Conn.Read
	err        error
	over       bool // its reply has been decided
}

func newConnection(s *session, dial *pluginpb.Dial) *connection {
	c := &connection{session: s}
	c.ctx, c.hangUp = context.WithCancel(context.Background())
	for _, r := range dial.Regions {
		c.sizes = append(c.sizes, int(r.Size))
	}
	return c
}

// run dials, waits for the host to hang up, and closes the connection.
func (c *connection) run(dial *pluginpb.Dial) {
	ctx, dialed := context.WithCancel(c.ctx)
	defer dialed()
	conn, err := c.session.transport.Dial(ctx, dial.Address)
	if c.session.strict {
		dialed()
	}
	if err == nil {
		c.setConn(conn)
	}
	c.session.send(&pluginpb.Report{Kind: &pluginpb.Report_Dialed{
		Dialed: &pluginpb.Dialed{Conn: dial.Conn, Error: errorProto(err)},
	}})
	if err != nil {
		return
	}
	<-c.ctx.Done()
	c.setConn(nil)
	c.working.Wait()
	if err := conn.Close(); err != nil {
		c.session.log.Warn("closing a connection failed", "error", err)
	}
}

func (c *connection) setConn(conn Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conn = conn
}

// start queues a read. If it returns an error, the read has not been answered.
func (c *connection) start(command *pluginpb.Read) error {
	checked, err := checkedPlan(command.Plan, c.sizes, c.session.sizes)
	if err != nil {
		return err
	}
	if checked.Bytes == 0 {
		c.session.done(command.Id, nil)
		return nil
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	conn := c.conn
	if conn == nil {
		return fmt.Errorf("connection %d is not open", command.Conn)
	}
	limits := c.session.limits
	r := &read{id: command.Id, connection: c, rest: checked, size: checked.Bytes, turn: c.turns, slice: limits.SliceBytes}
	// Smaller slices only help if workers are free. On a busy connection they would mean more turns to wait for.
	if c.workers == 0 {
		r.slice = sliceBytes(checked.Bytes, limits)
	}
	r.ctx, r.stop = context.WithCancel(c.ctx)
	c.session.reads.Store(r.id, r)
	c.queue.add(r)

	for left := checked.Bytes; left > 0 && c.workers < limits.Parallel; left -= r.slice {
		c.workers++
		c.working.Go(func() { c.work(conn) })
	}
	return nil
}

// sliceBytes returns a slice size that spreads a read of the given size over all workers. Slices are at least 512
// KiB, since a smaller one is copied in less time than it takes to wake a thread.
func sliceBytes(size int, limits Limits) int {
	const least = 512 << 10
	shares := (size-1)/limits.Parallel/least + 1
	return min(shares*least, limits.SliceBytes)
}

func (c *connection) work(conn Conn) {
	var others yielder
	for first := true; ; first = false {
		r, slice := c.next()
		if r == nil {
			return
		}
		if !first {
			others.yield()
		}
		err := r.ctx.Err()
		if err == nil {
			m := newMeter(r, slice.Bytes)
			if err = conn.Read(m, Plan{slice}); err == nil {
				m.add(int64(slice.Bytes))
			}
		}
		c.update(r, -1, err)
	}
}

// next takes a slice from the read whose turn it is. With none left, the worker retires.
func (c *connection) next() (r *read, slice plan.Plan) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r = c.queue.whoseTurn(); r == nil {
		c.workers--
		return nil, slice
	}
	if slice, r.rest = r.rest.Cut(r.slice); r.rest.Bytes == 0 {
		c.queue.remove(r)
	}
	c.turns++
	r.turn = c.turns
	r.running++
	return r, slice
}

func (c *connection) cancel(r *read) { c.update(r, 0, context.Canceled) }

// update records that slices of r have started or stopped, perhaps with an error. It answers the host once r is
// over, which is when none of its slices is running or left. After ErrNotStopped it answers at once, since the
// host has to kill the plugin anyway.
func (c *connection) update(r *read, running int, err error) {
	c.mu.Lock()
	r.running += running
	notStopped := errors.Is(err, ErrNotStopped)
	switch {
	case err != nil && r.err == nil:
		r.err = err
		r.stop()
		if r.rest.Bytes > 0 {
			r.rest = plan.Plan{}
			c.queue.remove(r)
		}
	case notStopped:
		r.err = fmt.Errorf("%w; %w", r.err, err)
	}
	over := !r.over && (notStopped || r.running == 0 && r.rest.Bytes == 0)
	r.over = r.over || over
	result := r.err
	c.mu.Unlock()

	if over {
		r.stop()
		c.session.done(r.id, result)
	}
}
