// Package limit measures what a machine can do with no protocol at all: a bare copy, a bare TCP
// stream and an empty gRPC call. It is the baseline for the transports, so it shares no code
// with them.
package limit

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// batchBytes is how much work a thread takes at a time.
const batchBytes = 1 << 20

// Pieces cuts memory into pieces of one size and returns count of them, in random order. They
// repeat only if the memory has too few.
func Pieces(memory [][]byte, size, count int) [][]byte {
	var all [][]byte
	for _, m := range memory {
		for ; len(m) >= size; m = m[size:] {
			all = append(all, m[:size])
		}
	}
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	for len(all) > 0 && len(all) < count {
		all = append(all, all...)
	}
	return all[:min(count, len(all))]
}

func perBatch(pieces [][]byte) int { return min(max(batchBytes/len(pieces[0]), 1), 1024) }

// Copies are the copy routines that this processor supports, by name. Which is fastest depends on
// the machine and on the size of the pieces.
var Copies = map[string]func(dst, src [][]byte){"memmove": memmove}

func memmove(dst, src [][]byte) {
	for i := range dst {
		copy(dst[i], src[i])
	}
}

// Copy times one of the Copies from src to dst, on that many threads.
func Copy(method string, dst, src [][]byte, threads int) time.Duration {
	move, step := Copies[method], perBatch(dst)
	var taken atomic.Int64
	var running sync.WaitGroup
	began := time.Now()
	for range threads {
		running.Go(func() {
			for {
				first := int(taken.Add(int64(step))) - step
				if first >= len(dst) {
					return
				}
				end := min(first+step, len(dst))
				move(dst[first:end], src[first:end])
			}
		})
	}
	running.Wait()
	return time.Since(began)
}
