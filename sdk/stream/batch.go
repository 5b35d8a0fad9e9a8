package stream

import (
	"io"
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
	// The processor's own prefetcher is too slow to help with short pieces, so we prefetch each this many pieces
	// before we copy it.
	lookahead = 8
)

var (
	batches     = sync.Pool{New: func() any { return new(batch) }}
	packBuffers = sync.Pool{New: func() any { return new([batchPieces * packBelow]byte) }}
)

// A batch collects pieces of an arena on their way to or from a socket.
type batch struct {
	socket  *socket
	sending bool
	pipes   pipes // where to get a pipe from; nil after the first attempt, whether or not that got one
	pipe    *pipe
	sealer  *sealer // set if it sends on an encrypted stream
	opener  *opener // set if it receives from one

	pieces [batchPieces][]byte
	vector vector
	count  int
	bytes  int
}

// send writes the answer to a read: the plan's segments of arena, through one of ps where that pays.
func send(s *socket, arena []byte, plan sdk.Plan, ps pipes) error {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	b.socket, b.sending, b.pipes, b.pipe, b.sealer, b.opener = s, true, ps, nil, nil, nil
	header := appendHeader(nil, kindData, plan.Bytes())
	if s.ciphers != nil {
		b.sealer = newSealer(s)
		_ = b.sealer.write(header) // an empty buffer has room for it
		return b.sealer.finish(b.move(arena, plan))
	}
	if err := s.sendHeader(header); err != nil {
		return err
	}
	err := b.move(arena, plan)
	ps.close(b.pipe)
	return err
}

// receive reads the answer to a read, and fills the plan's segments of arena.
func receive(s *stream, arena []byte, plan sdk.Plan) error {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	b.socket, b.sending, b.sealer, b.opener = s.socket, false, nil, nil
	var from io.Reader = s
	if s.ciphers != nil {
		b.opener = newOpener(s, &s.ciphers.in)
		defer b.opener.release()
		from = b.opener
	}
	if err := readAnswer(from, plan.Bytes()); err != nil {
		return err
	}
	return b.move(arena, plan)
}

// move sends or receives all of the plan's segments. It joins those that are neighbours in our arena, whether or
// not they are in the peer's.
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

// flush moves the batch and leaves it empty.
func (b *batch) flush() error {
	pieces, bytes := b.pieces[:b.count], b.bytes
	b.count, b.bytes = 0, 0
	switch {
	case b.sealer != nil:
		return b.sealer.write(pieces...)
	case b.opener != nil:
		return b.opener.fill(pieces, b.socket.land)
	case bytes < len(pieces)*packBelow:
		return b.flushPacked(pieces, bytes)
	case !b.sending:
		return b.socket.fill(b.vector.of(pieces...))
	case bytes < max(len(pieces)*minSplicePiece, minSpliceBatch):
		return b.socket.send(b.vector.of(pieces...), nil)
	case b.pipes != nil && b.socket.raw != nil:
		b.pipe, b.pipes = b.pipes.open(), nil
	}
	return b.socket.send(b.vector.of(pieces...), b.pipe)
}

func (b *batch) flushPacked(pieces [][]byte, bytes int) error {
	buffer := packBuffers.Get().(*[batchPieces * packBelow]byte)
	defer packBuffers.Put(buffer)
	packed := buffer[:bytes]
	if b.sending {
		at := 0
		for i, p := range pieces {
			if i+lookahead < len(pieces) {
				later := pieces[i+lookahead]
				prefetch(&later[0], min(len(later), packBelow))
			}
			at += copy(packed[at:], p)
		}
		return b.socket.send(b.vector.of(packed), nil)
	}
	before := b.socket.moved
	err := b.socket.fill(b.vector.of(packed))
	if err != nil { // what did arrive counts as landed, and will not be asked for again
		packed = packed[:b.socket.moved-before]
		scatterPortably(pieces, packed)
		return err
	}
	scatter(pieces, packed)
	return nil
}

func scatterPortably(pieces [][]byte, packed []byte) {
	for _, p := range pieces {
		packed = packed[copy(p, packed):]
	}
}
