package gate

import (
	"container/list"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	shortFor    = time.Second // after running out, how long idle connections go on giving way at once
	warnEvery   = 10 * time.Second
	describeFor = time.Minute
)

// A Pool shares a process's limit on open files among its connections, so a process has one.
// Idle connections may take half of the limit and unproven ones a quarter. If descriptors run out
// all the same, idle connections give way, and the pool says so when that is not enough.
type Pool struct {
	limit   int
	warn    func(message string, args ...any)
	ranOut  atomic.Pointer[time.Time] // the last time
	servers atomic.Int64

	mu sync.Mutex
	// These hold *idler, oldest first.
	willing, unwilling list.List
	warned             time.Time
	spare              *os.File // Held in reserve. Closing it frees a descriptor with which a peer can be told that we have none.
}

type idler struct {
	conn    io.Closer
	element *list.Element // nil once the pool has closed it
}

// NewPool returns a pool of the process's present limit. It calls warn, which may be nil and takes
// what an hclog.Logger's Warn does, at most once in 10 s.
func NewPool(warn func(message string, args ...any)) *Pool {
	limit := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // the usual limit will do
	return &Pool{limit: int(min(limit.Cur, 1<<30)), warn: warn}
}

// Limit returns how many descriptors the process may have open.
func (p *Pool) Limit() int { return p.limit }

// Idle lets the pool close c, until resume is called. resume must be called once, and reports whether c is still
// open. Set willing if the dialer of c dials again after losing it. One that is not willing is closed only when
// descriptors have run out and no willing one is left.
func (p *Pool) Idle(c io.Closer, willing bool) (resume func() bool) {
	idlers, i := &p.unwilling, &idler{conn: c}
	if willing {
		idlers = &p.willing
	}
	p.mu.Lock()
	i.element = idlers.PushBack(i)
	crowded := p.willing.Len()+p.unwilling.Len() > p.limit/2
	p.mu.Unlock()
	if crowded || p.Short() {
		p.closeOldest(&p.willing)
	}
	return func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		if i.element != nil {
			idlers.Remove(i.element)
		}
		return i.element != nil
	}
}

func (p *Pool) closeOldest(idlers *list.List) bool {
	p.mu.Lock()
	oldest := idlers.Front()
	if oldest == nil {
		p.mu.Unlock()
		return false
	}
	i := idlers.Remove(oldest).(*idler)
	i.element = nil
	p.mu.Unlock()
	i.conn.Close()
	return true
}

// MakeRoom is for a caller that could not get a descriptor. It closes the connection that has been
// idle longest, and reports whether there was one.
func (p *Pool) MakeRoom() bool {
	if p.closeOldest(&p.willing) || p.closeOldest(&p.unwilling) {
		return true
	}
	now := time.Now()
	p.ranOut.Store(&now)
	p.mu.Lock()
	due := now.Sub(p.warned) >= warnEvery
	if due {
		p.warned = now
	}
	p.mu.Unlock()
	if due && p.warn != nil {
		p.warn("out of file descriptors, so connections wait or fail: raise `ulimit -n`", "limit", p.limit)
	}
	return false
}

// Short reports whether descriptors ran out within the last second. Connections that would only
// add speed should not be opened then.
func (p *Pool) Short() bool { return p.ranOutWithin(shortFor) }

// Describe returns words for a status if descriptors ran out within the last minute, or else "".
func (p *Pool) Describe() string {
	if !p.ranOutWithin(describeFor) {
		return ""
	}
	return fmt.Sprintf("ran out of file descriptors within the last minute (ulimit -n is %d)", p.limit)
}

func (p *Pool) ranOutWithin(d time.Duration) bool {
	at := p.ranOut.Load()
	return at != nil && time.Since(*at) < d
}

// Exhausted reports whether err means that this process, or its machine, has no descriptor left.
func Exhausted(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// maxUnproven is the bound for each server.
func (p *Pool) maxUnproven() int {
	return min(max(p.limit/4/int(p.servers.Load()), 1), maxUnproven)
}

// keepSpare opens the spare descriptor if the pool has servers and no spare. It reports whether there is one now.
func (p *Pool) keepSpare() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.spare == nil && p.servers.Load() > 0 {
		p.spare, _ = os.Open(os.DevNull) // tried again after the next accept
	}
	return p.spare != nil
}

func (p *Pool) closeSpare() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.spare != nil {
		p.spare.Close()
		p.spare = nil
	}
}
