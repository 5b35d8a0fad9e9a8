package conformance

import (
	"bytes"
	"fmt"
	"math/rand/v2"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/memory/quota"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30
)

// A pattern is a repeating sequence of bytes. Two periods are stored, so that one period from any
// offset is a slice, and filling and comparing go at the speed of memory.
type pattern []byte

// period is prime, so an offset that is off by a power of two, or cut to 32 bits, meets other bytes.
const period = 65521

// blankByte fills whatever no read should have written. No other pattern holds it.
const blankByte = 0xa5

var blank = uniform(blankByte)

func uniform(b byte) pattern { return bytes.Repeat([]byte{b}, 2*period) }

func newPattern(random *rand.Rand) pattern {
	p := make(pattern, period, 2*period)
	_, _ = rand.NewChaCha8([32]byte{byte(random.Int()), byte(random.Int()), byte(random.Int())}).Read(p) // it cannot fail
	p = bytes.ReplaceAll(p, []byte{blankByte}, []byte{0})
	return append(p, p...)
}

// fill sets b to the pattern from offset on.
func (p pattern) fill(b []byte, offset int) {
	for chunk := p[offset%period:][:period]; len(b) > 0; {
		b = b[copy(b, chunk):]
	}
}

// differs returns the first index at which b is not the pattern from offset on, or -1.
func (p pattern) differs(b []byte, offset int) int {
	chunk := p[offset%period:][:period]
	for at := 0; at < len(b); at += period {
		part := b[at:min(at+period, len(b))]
		if bytes.Equal(part, chunk[:len(part)]) {
			continue
		}
		for i := range part {
			if part[i] != chunk[i] {
				return at + i
			}
		}
		return at // it is being written as we look
	}
	return -1
}

// A span is the bytes from one offset up to another.
type span struct{ from, to int }

func (s span) size() int { return s.to - s.from }

// part returns the ith of n equal parts of s.
func (s span) part(i, n int) span {
	size := s.size() / n
	return span{s.from + i*size, s.from + (i+1)*size}
}

// A memory is an arena whose right contents are known: a pattern of its own where peers read,
// and blank where reads land. What a read brought is wiped once it has been compared.
type memory struct {
	owner   string // such as "the reader"
	arena   *arena.Arena
	pattern pattern
	offered []span
	blanks  []span
}

// source returns memory that holds a pattern throughout.
func (r *rig) source(owner string, size int) *memory { return r.dense(owner, size, size) }

// sink returns memory that is blank throughout.
func (r *rig) sink(owner string, size int) *memory { return r.dense(owner, size, 0) }

// dense returns memory that holds a pattern up to split, and is blank from there.
func (r *rig) dense(owner string, size, split int) *memory {
	a, err := arena.New(size)
	if err != nil {
		free, where := quota.Memory()
		if free < size {
			r.skipf("it needs another %s of memory, and %s has %s", arena.Size(size), where, arena.Size(free))
		}
		r.must(err)
	}
	return r.addMemory(&memory{owner: owner, arena: a, offered: []span{{0, split}}, blanks: []span{{split, size}}})
}

// sparse returns memory of which only the given spans are ever touched.
func (r *rig) sparse(owner string, size int, offered, blanks []span) *memory {
	a, err := arena.NewSparse(size)
	r.must(err)
	return r.addMemory(&memory{owner: owner, arena: a, offered: offered, blanks: blanks})
}

func (r *rig) addMemory(m *memory) *memory {
	r.memories = append(r.memories, m)
	m.rewrite(newPattern(r.rand))
	for _, s := range m.blanks {
		blank.fill(m.bytes(s), 0)
	}
	return m
}

func (m *memory) all() span           { return span{0, len(m.arena.Data)} }
func (m *memory) bytes(s span) []byte { return m.arena.Data[s.from:s.to] }

// rewrite changes all that peers read.
func (m *memory) rewrite(p pattern) {
	m.pattern = p
	for _, s := range m.offered {
		p.fill(m.bytes(s), s.from)
	}
}

// verify reports a byte that is not as it should be while no read is under way.
func (m *memory) verify() error {
	for _, s := range m.offered {
		if i := m.pattern.differs(m.bytes(s), s.from); i >= 0 {
			return fmt.Errorf("byte %d of %s's memory changed, which was only there to be read", s.from+i, m.owner)
		}
	}
	for _, s := range m.blanks {
		if i := blank.differs(m.bytes(s), 0); i >= 0 {
			return fmt.Errorf("byte %d of %s's memory was written, outside the destinations of every read under way", s.from+i, m.owner)
		}
	}
	return nil
}
