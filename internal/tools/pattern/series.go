package pattern

import "encoding/binary"

// PoisonByte fills memory that nothing should write.
const PoisonByte = 0xA5

// A series is the little-endian 64-bit words first, first+step, first+2*step and so on. It costs
// one addition a word, which keeps up with memory.
type series struct{ first, step uint64 }

var poison = repeated(PoisonByte)

func repeated(b byte) series { return series{first: uint64(b) * 0x0101010101010101} }

// at returns the series' byte i.
func (s series) at(i int) byte { return byte((s.first + uint64(i/8)*s.step) >> (i % 8 * 8)) }

// write fills b with s. The race detector cannot see the other processes that share an arena, so
// here and in holds it would only cost time.
//
//go:norace
func write(b []byte, s series) {
	word, step := s.first, s.step
	for ; len(b) >= 32; b, word = b[32:], word+4*step {
		binary.LittleEndian.PutUint64(b, word)
		binary.LittleEndian.PutUint64(b[8:], word+step)
		binary.LittleEndian.PutUint64(b[16:], word+2*step)
		binary.LittleEndian.PutUint64(b[24:], word+3*step)
	}
	for i := range b {
		b[i] = series{word, step}.at(i)
	}
}

// holds reports whether b is the start of s.
//
//go:norace
func holds(b []byte, s series) bool {
	word, step := s.first, s.step
	var differ uint64
	for ; len(b) >= 32; b, word = b[32:], word+4*step {
		differ |= (binary.LittleEndian.Uint64(b) ^ word) |
			(binary.LittleEndian.Uint64(b[8:]) ^ (word + step)) |
			(binary.LittleEndian.Uint64(b[16:]) ^ (word + 2*step)) |
			(binary.LittleEndian.Uint64(b[24:]) ^ (word + 3*step))
	}
	return differ == 0 && (len(b) == 0 || firstDifference(b, series{word, step}) < 0)
}

// firstDifference returns the offset of the first byte of b that is not the one in s, or -1.
func firstDifference(b []byte, s series) int {
	for i, got := range b {
		if got != s.at(i) {
			return i
		}
	}
	return -1
}

// mix spreads every bit of x over the result, one to one.
func mix(x uint64) uint64 {
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}
