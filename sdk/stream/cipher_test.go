package stream

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
	"github.com/kvhaul/kvhaul/sdk"
)

var encrypted = map[string]string{"encrypt_loopback": "true", "streams": "1"}

// A tap stands between a consumer and a producer. It shows its function each byte on its way, with
// the number of its stream and its place in that, and passes on what the function makes of it.
type tap struct {
	up, down func(stream, at int, b byte) byte
}

// before returns the producer's address with the tap in place of its endpoint.
func (p tap) before(t *testing.T, producer *transport) []byte {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(func() {
		l.Close()
		running.Wait()
	})
	pass := func(stream int, from, to net.Conn, change func(int, int, byte) byte) {
		defer to.Close()
		for at, buffer := 0, make([]byte, 32<<10); ; {
			n, err := from.Read(buffer)
			for i := 0; i < n && change != nil; i++ {
				buffer[i] = change(stream, at+i, buffer[i])
			}
			at += n
			if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
				return
			}
		}
	}
	running.Go(func() {
		for stream := 0; ; stream++ {
			near, err := l.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", producer.address.Endpoints[0])
			if !assert.NoError(t, err) {
				return
			}
			running.Go(func() { pass(stream, near, far, p.up) })
			running.Go(func() { pass(stream, far, near, p.down) })
		}
	})
	tapped := transport{address: producer.address}
	tapped.address.Endpoints = []string{l.Addr().String()}
	return tapped.Address()
}

func TestAnEncryptedReadOfAnyShapeIsExact(t *testing.T) {
	const size = 3 << 20
	producer, consumer := start(t, size, encrypted), start(t, size, encrypted)
	c, r := transporttest.Connect(t, consumer, producer.Address()), rand.New(rand.NewPCG(1, 2))
	for _, longest := range []int{3, 300, 2 * ownRecord, 3 * maxPlaintext} {
		transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), transporttest.Scattered(r, min(size, 5000*longest), longest)...)
	}
	for _, length := range []int{1, maxPlaintext - headerSize, maxPlaintext, maxPlaintext + 1, recordBuffer, size} {
		transporttest.RequireRead(t, c, consumer.arena(), producer.arena(), sdk.Segment{Len: length})
	}
}

func TestOneSideIsEnoughToEncrypt(t *testing.T) {
	off := map[string]string{"encrypt": "false"}
	for name, c := range map[string]struct {
		producer, consumer map[string]string
		clear              bool
	}{"the producer": {encrypted, off, false}, "the consumer": {off, encrypted, false}, "neither": {off, off, true}} {
		t.Run(name, func(t *testing.T) {
			producer, consumer := start(t, 4096, c.producer), start(t, 4096, c.consumer)
			var mu sync.Mutex
			captures := map[int][]byte{}
			address := tap{down: func(stream, _ int, b byte) byte {
				mu.Lock()
				defer mu.Unlock()
				captures[stream] = append(captures[stream], b)
				return b
			}}.before(t, producer)
			for range 2 {
				transporttest.RequireRead(t, transporttest.Connect(t, consumer, address), consumer.arena(), producer.arena(), sdk.Segment{Len: 4096})
			}
			mu.Lock()
			defer mu.Unlock()
			assert.Equal(t, c.clear, bytes.Contains(captures[0], producer.arena()[2000:2016]))
			assert.Equal(t, c.clear, bytes.Contains(captures[0], captures[1][2000:2016]), "two streams have the same key")
		})
	}
}

// One bit is flipped in each part of a stream in turn: the proof, a record's length, its ciphertext and its tag.
func TestDamageIsReadAgain(t *testing.T) {
	producer := start(t, 1<<18, encrypted)
	for _, at := range []int{0, 40, 66, 70, 85, 86, 87, 88, 90, 100, 113, 115, 120, 70_000, 1 << 18} {
		flip := func(stream, place int, b byte) byte {
			if stream == 0 && place == at {
				return b ^ 1
			}
			return b
		}
		for _, p := range []tap{{up: flip}, {down: flip}} {
			t.Run("", func(t *testing.T) {
				consumer := start(t, 1<<18, encrypted)
				clear(consumer.arena())
				transporttest.RequireRead(t, transporttest.Connect(t, consumer, p.before(t, producer)), consumer.arena(), producer.arena(), sdk.Segment{Len: 1 << 18})
				if p.down != nil && at > 1000 {
					assert.Equal(t, uint64(1), consumer.Counters()["damaged_records"])
				}
			})
		}
	}
}

func TestDamageThatGoesOnIsCorrupt(t *testing.T) {
	producer, consumer := start(t, 4096, encrypted), start(t, 4096, encrypted)
	var at atomic.Int64
	flip := func(_, place int, b byte) byte {
		if place == int(at.Load()) {
			return b ^ 0x10
		}
		return b
	}
	for place, p := range map[int64]tap{95: {up: flip}, 1000: {down: flip}} {
		at.Store(place)
		err := transporttest.Connect(t, consumer, p.before(t, producer)).Read(t.Context(), sdk.NewPlan(sdk.Segment{Len: 4096}))
		require.ErrorIs(t, err, sdk.ErrCorrupt)
	}
}

func TestARecordOpensOnlyInItsPlaceAndKeysAreReplaced(t *testing.T) {
	out, in := direction{secret: []byte("s")}, direction{secret: []byte("s")}
	first := out.seal(nil, []byte("same"))
	for _, want := range []error{nil, errDamaged} {
		_, err := in.open(nil, first)
		require.Equal(t, want, err)
	}

	secret := out.secret
	out.records, in.records = recordsPerKey, recordsPerKey
	plaintext, err := in.open(nil, out.seal(nil, []byte("same")))
	require.NoError(t, err)
	assert.Equal(t, "same", string(plaintext))
	assert.NotEqual(t, secret, out.secret)
}

// FuzzRecords checks that whatever is done to a stream, what opens is the start of what was sealed.
func FuzzRecords(f *testing.F) {
	out := direction{secret: []byte("s")}
	sent := bytes.Repeat([]byte("kv"), 50)
	one, two := out.seal(nil, sent[:40]), out.seal(nil, sent[40:])
	f.Add(slices.Concat(one, two))
	f.Add(slices.Concat(one, one))
	f.Add(two)
	f.Fuzz(func(t *testing.T, data []byte) {
		r := newOpener(bytes.NewReader(data), &direction{secret: []byte("s")})
		defer r.release()
		opened, _ := io.ReadAll(r) // it may end in damage
		require.True(t, bytes.HasPrefix(sent, opened))
	})
}
