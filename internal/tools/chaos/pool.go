package chaos

import (
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// A pool hands out a group's blocks. A free block holds poison, which is checked when the block
// is next taken. The one that has been free longest goes first, to give a late write the most time.
type pool struct {
	layout  *pattern.Layout
	arena   []byte
	written func(error) // called when poison is found disturbed

	mu          sync.Mutex
	changed     sync.Cond
	free        []int
	outstanding int
	closed      bool
}

func newPool(layout *pattern.Layout, arena []byte, written func(error)) *pool {
	p := &pool{layout: layout, arena: arena, written: written, free: rand.Perm(layout.Blocks())}
	p.changed.L = &p.mu
	layout.Poison(arena, layout.Whole(p.free))
	return p
}

// take waits for n blocks, which keep the arena mapped until they are given back.
// It returns nil if the pool is closed.
func (p *pool) take(n int) []int {
	p.mu.Lock()
	for len(p.free) < n && !p.closed {
		p.changed.Wait()
	}
	if p.closed {
		p.mu.Unlock()
		return nil
	}
	blocks := slices.Clone(p.free[:n])
	p.free = p.free[n:]
	p.outstanding++
	p.mu.Unlock()

	p.check(blocks)
	return blocks
}

// give ends a take and frees blocks, which the caller has poisoned. Any left out stay unused.
func (p *pool) give(blocks []int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, blocks...)
	p.outstanding--
	p.changed.Broadcast()
}

// close waits for a give for every take, and checks the free blocks a last time.
func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.changed.Broadcast()
	for p.outstanding > 0 {
		p.changed.Wait()
	}
	p.check(p.free)
}

func (p *pool) check(blocks []int) {
	whole := p.layout.Whole(blocks)
	if err := p.layout.VerifyPoison(p.arena, whole); err != nil {
		p.written(err)
		p.layout.Poison(p.arena, whole)
	}
}
