package tcp

import (
	"sync"

	"github.com/kvhaul/kvhaul/sdk"
)

const (
	// A batch is what one system call is offered.
	batchPieces = 256
	batchBytes  = 1 << 20

	// Pieces shorter than this, on average, cost the kernel more than an extra copy costs us.
	// They go through a buffer that stays in the core's cache.
	packBelow = 1024
)

var (
	batches     = sync.Pool{New: func() any { return new(batch) }}
	packBuffers = sync.Pool{New: func() any { return new([batchPieces * packBelow]byte) }}
)

// A batch collects pieces of an arena on their way to or from a socket.
type batch struct {
	socket  *socket
	sending bool
	pieces  [batchPieces][]byte
	vector  vector
	count   int
	bytes   int
}

// send writes header and then the plan's segments of arena.
func send(s *socket, header, arena []byte, plan sdk.Plan) error {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	b.socket, b.sending = s, true
	b.pieces[0], b.count, b.bytes = header, 1, len(header)
	return b.move(arena, plan)
}

// receive fills the plan's segments of arena.
func receive(s *socket, arena []byte, plan sdk.Plan) error {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	b.socket, b.sending, b.count, b.bytes = s, false, 0, 0
	return b.move(arena, plan)
}

// move joins segments that are neighbours on this side, whatever they are on the other.
func (b *batch) move(arena []byte, plan sdk.Plan) error {
	start, end := 0, 0
	for s := range plan.Segments() {
		at := s.Dst
		if b.sending {
			at = s.Src
		}
		if at != end {
			if err := b.add(arena[start:end]); err != nil {
				return err
			}
			start = at
		}
		end = at + s.Len
	}
	if err := b.add(arena[start:end]); err != nil {
		return err
	}
	return b.flush()
}

func (b *batch) add(piece []byte) error {
	if len(piece) == 0 {
		return nil
	}
	b.pieces[b.count] = piece
	b.count++
	b.bytes += len(piece)
	if b.count == batchPieces || b.bytes >= batchBytes {
		return b.flush()
	}
	return nil
}

func (b *batch) flush() error {
	pieces, bytes := b.pieces[:b.count], b.bytes
	b.count, b.bytes = 0, 0
	if bytes >= len(pieces)*packBelow {
		return b.socket.transfer(b.sending, &b.vector, pieces...)
	}

	buffer := packBuffers.Get().(*[batchPieces * packBelow]byte)
	defer packBuffers.Put(buffer)
	packed := buffer[:bytes]
	if b.sending {
		at := 0
		for _, p := range pieces {
			at += copy(packed[at:], p)
		}
		return b.socket.transfer(true, &b.vector, packed)
	}
	if err := b.socket.transfer(false, &b.vector, packed); err != nil {
		return err
	}
	for _, p := range pieces {
		packed = packed[copy(p, packed):]
	}
	return nil
}
