package sim

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"time"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
)

const (
	ms = time.Millisecond

	stall       = 2 * time.Second
	lease       = 2 * time.Second
	longTimeout = 25 * time.Second // enough for a bystander to outlast several fences
	fenceTime   = 5 * time.Second
	loadTime    = 1200 * ms // requests and faults begin within this
)

// A run is the simulation of one seed.
type run struct {
	*rand.Rand
	now      time.Duration
	schedule schedule
	steps    int
	print    func(string)
	outcomes map[string]int

	model       []layout.GroupSpec
	plain       bool      // its requests name no groups
	engines     [][]*node // by stage and rank
	nodes       []*node
	backends    []backend
	listening   []*plugin // a plugin's address is its index
	attempts    int
	checksum    bool
	descriptors int
	window      int

	duplicates, reorders bool // what the network does to messages
	faults               []*fault
	pulled               []*request
	transfers            int
	longestWait          time.Duration // for an offer
	unfinished           int           // requests without an event, and things still to be done
	orderly              bool          // engines neither cancel nor hold
	faultsOver           bool
}

// A violation is a broken promise.
type violation string

func (r *run) violated(format string, args ...any) {
	panic(violation(fmt.Sprintf("at %s: ", r.now) + fmt.Sprintf(format, args...)))
}

// catch is deferred, and turns a violation or a panic into an error.
func (r *run) catch(err *error) {
	switch p := recover().(type) {
	case nil:
	case violation:
		*err = fmt.Errorf("%s", p)
	default:
		*err = fmt.Errorf("at %s a host panicked: %v\n%s", r.now, p, debug.Stack())
	}
}

func simulate(seed uint64, print func(string)) (outcomes map[string]int, err error) {
	r := &run{Rand: rand.New(rand.NewPCG(seed, 0)), print: print, outcomes: map[string]int{}}
	defer r.catch(&err)

	r.build()
	for range 4 + r.IntN(8) {
		r.mustRunAfter(r.upTo(loadTime), func() { r.transfer(pick(r, r.engines), pick(r, r.engines)) })
	}
	for range r.IntN(4) {
		r.mustRunAfter(r.upTo(loadTime), r.injectFault)
	}
	for range r.IntN(2) * r.IntN(8) {
		r.mustRunAfter(r.upTo(loadTime), r.operate)
	}
	if r.chance(10) { // few of the slow links above last long enough for a pull to give way
		f := &fault{kind: slowLink, a: pick(r, r.nodes), until: 4 * stall, effectsUntil: 4*stall + 700*ms}
		r.faults = append(r.faults, f)
		r.logf("FAULT %s: %s for %s", f.kind, f.a, f.until)
		r.slowDown(f)
		r.mustRunAfter(f.effectsUntil, func() {})
	}
	r.runUntilIdle()

	r.logf("the faults are over")
	r.faultsOver = true
	for _, from := range r.engines {
		for _, to := range r.engines {
			r.transfer(from, to)
			r.runUntilIdle()
		}
	}

	// Ended leases are swept in batches, and an early abandon waits as long as its claim would.
	// The network may repeat it for 400 ms.
	r.mustRunAfter(max(lease+lease/4, stall, r.longestWait)+500*ms, func() {})
	r.runUntilIdle()
	for _, n := range r.nodes {
		if kept := n.host.ledger.Retained(); kept != n.host.quarantined {
			r.violated("%s still keeps %d things, and has %d blocks that were never fenced", n, kept, n.host.quarantined)
		}
		if peers := len(n.host.ledger.Consumer.Peers()); r.descriptors > 0 && peers > r.descriptors/16 {
			r.violated("%s keeps %d idle peers with %d descriptors", n, peers, r.descriptors)
		}
	}
	return r.outcomes, nil
}

// build makes two or three engines of one model, each sharded and laid out in its own way.
func (r *run) build() {
	var tpSizes []int
	r.model, tpSizes = r.drawModel()
	r.attempts, r.checksum = pick(r, []int{1, 1, 2}), r.chance(3)
	r.window = pick(r, []int{1, 4, consumer.DefaultWindow})
	r.descriptors = pick(r, []int{0, 0, 16, 32})
	r.duplicates, r.reorders = r.chance(2), r.chance(2)
	for i := range 1 + r.IntN(2) {
		r.backends = append(r.backends, backend{
			name: string(rune('a' + i)), cancel: cancelStyle(r.IntN(3)), orphan: orphanStyle(r.IntN(3)), counts: !r.chance(4), probes: !r.chance(4),
		})
	}
	r.backends[0].local = len(r.backends) == 2 && r.chance(2)

	for e := range pick(r, []int{2, 2, 3}) {
		spec := layout.Spec{Model: "m", TPSize: pick(r, tpSizes), PPSize: 1}
		if !r.plain && spec.TPSize <= 2 {
			spec.PPSize = 1 + r.IntN(4-spec.TPSize)
		}
		var ranks []*node
		for spec.PPRank, spec.Groups = range r.drawStages(r.model, spec.PPSize) {
			for spec.TPRank = range spec.TPSize {
				ranks = append(ranks, r.newNode(fmt.Sprintf("e%dr%d", e, len(ranks)), spec))
			}
		}
		r.engines, r.nodes = append(r.engines, ranks), append(r.nodes, ranks...)
	}
	r.logf("%+v, attempts %d, checksum %t, repeats %t, reorders %t", r.backends, r.attempts, r.checksum, r.duplicates, r.reorders)
}

// runUntilIdle runs until every request has ended and every fault is over.
func (r *run) runUntilIdle() {
	for r.unfinished > 0 {
		if r.steps++; r.steps > 500_000 {
			r.violated("the run does not come to an end")
		}
		next := r.schedule[0]
		last := len(r.schedule) - 1
		r.schedule[0], r.schedule = r.schedule[last], r.schedule[:last]
		if last > 0 {
			heap.Fix(&r.schedule, 0)
		}
		r.now = next.at
		next.do()
	}
}

// at schedules do, after all that is already due at that time.
func (r *run) at(when time.Duration, do func()) {
	r.steps++
	r.schedule = append(r.schedule, item{max(when, r.now), r.steps, do})
	heap.Fix(&r.schedule, len(r.schedule)-1)
}

func (r *run) after(d time.Duration, do func()) { r.at(r.now+d, do) }

// mustRunAfter is like after, but runUntilIdle does not return before do has run.
func (r *run) mustRunAfter(d time.Duration, do func()) {
	r.unfinished++
	r.after(d, func() {
		r.unfinished--
		do()
	})
}

func (r *run) upTo(d time.Duration) time.Duration { return time.Duration(r.Int64N(int64(d))) }

// chance is true one time in n.
func (r *run) chance(n int) bool { return r.IntN(n) == 0 }

func pick[T any](r *run, from []T) T { return from[r.IntN(len(from))] }

func (r *run) logf(format string, args ...any) {
	if r.print != nil {
		r.print(fmt.Sprintf("%12s  ", r.now.Round(time.Microsecond)) + fmt.Sprintf(format, args...))
	}
}

type item struct {
	at    time.Duration
	order int
	do    func()
}

// A schedule is a heap that is only changed through heap.Fix, since Push and Pop would box its
// items.
type schedule []item

func (a schedule) Len() int      { return len(a) }
func (a schedule) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (schedule) Push(any)        { panic("unused") }
func (schedule) Pop() any        { panic("unused") }

func (a schedule) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].order < a[j].order
}

// A process takes its inputs in order, keeps them while it is frozen and drops them once dead.
type process struct {
	dead, frozen bool
	backlog      []func()
}

func (p *process) take(input func()) {
	switch {
	case p.dead:
	case p.frozen:
		p.backlog = append(p.backlog, input)
	default:
		input()
	}
}

func (p *process) thaw() {
	backlog := p.backlog
	p.frozen, p.backlog = false, nil
	for _, input := range backlog {
		p.take(input)
	}
}

// A pipe delays what passes through it, and keeps it in order.
type pipe struct{ last time.Duration }

func (p *pipe) send(r *run, delay time.Duration, deliver func()) {
	p.last = max(p.last, r.now+delay)
	r.at(p.last, deliver)
}
